"""A conversation's items are stored once, and for just as long as a response needs them."""

from concurrent.futures import ThreadPoolExecutor
from string import ascii_lowercase

import openai
import pytest

from harness import MODEL
from harness.cluster import Cluster
from harness.fleet import Fleet
from harness.waiting import wait_for, wait_for_empty
from tests.compat.test_stored_format import IDS, STATE, restore
from tokenmill.broker.keys import pool_prefix
from tokenmill.broker.store import Store
from tokenmill.catalog import pool_for
from tokenmill_api import history as released
from tokenmill_api.dialects.responses import Place, input_items
from tokenmill_api.jobs.conversations import Conversations, Hold, Turn
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.prompting.served import ServedModel

BRIEF = {"model": MODEL, "temperature": 0, "max_output_tokens": 4}


@pytest.fixture(scope="module")
def running(tmp_path_factory, card):
    with Fleet(tmp_path_factory.mktemp("conversations"), card) as fleet:
        restore(fleet, STATE)
        worker = fleet.start_worker(wait=False)
        fleet.start_api()
        wait_for(worker.is_ready, "the worker")
        yield fleet


@pytest.fixture
def responses(running):
    return running.apis[0].client().responses


def say(responses, text, after=None, **fields):
    return responses.create(input=text, previous_response_id=after and after.id, **BRIEF | fields)


def listed(responses, response):
    items = responses.input_items.list(response.id, order="asc", limit=100)
    return [(item.id, item.content[0].text) for item in items]


def stored(*clients):
    """All that hashes hold: jobs and conversations."""
    hashes = [c.hgetall(key) for c in clients for key in c.scan_iter(_type="hash", count=1000)]
    return "".join(text for each in hashes for pair in each.items() for text in pair)


def conversation_keys(*clients):
    return [key for client in clients for key in client.keys("*conversation*")]


def test_the_store_grows_with_the_text(running, responses):
    texts = [f"Turn {number}: {'the old mill runs ' * 28}" for number in range(40)]
    sizes, turns = [len(stored(running.store.client))], [None]
    for text in texts:
        turns.append(say(responses, text, turns[-1]))
        if len(turns) % 20 == 1:
            sizes.append(len(stored(running.store.client)))
    assert sizes[2] - sizes[1] < 1.1 * (sizes[1] - sizes[0])
    assert [stored(running.store.client).count(text) for text in texts[1:]] == [1] * 39

    items = listed(responses, turns[-1])
    assert [text for _, text in items[::2]] == texts
    assert items[1::2] == [(turn.output[0].id, turn.output_text) for turn in turns[1:-1]]
    assert listed(responses, turns[20]) == items[:39]
    assert responses.retrieve(turns[-1].id) == turns[-1]
    spelt_out = responses.input_items.list(turns[-1].id, order="asc", limit=100).data
    again = say(responses, [item.to_dict() for item in spelt_out])
    assert again.output_text == turns[-1].output_text
    assert again.usage.input_tokens == turns[-1].usage.input_tokens > 4000


def test_deleting_removes_the_text_that_no_later_response_needs(running, responses):
    words = ["Root?", "Trunk?", "Left?", "Right?"]
    root = say(responses, words[0])
    trunk = say(responses, words[1], root)
    left, right = (say(responses, word, trunk) for word in words[2:])
    before = listed(responses, right)

    def kept_without(response):
        responses.delete(response.id)
        return [stored(running.store.client).count(word) for word in words]

    assert kept_without(root) == kept_without(trunk) == [1, 1, 1, 1]
    assert kept_without(left) == [1, 1, 0, 1]
    assert listed(responses, right) == before
    assert [text for _, text in before[::2]] == ["Root?", "Trunk?", "Right?"]
    assert kept_without(right) == [0, 0, 0, 0]
    assert not running.store.client.keys(f"*{root.id.removeprefix('resp_')}*")


def test_a_later_turns_input_can_be_referred_to(responses):
    second = say(responses, "Second", say(responses, "First"))
    item_id, _ = listed(responses, second)[-1]
    referring = say(responses, [{"type": "item_reference", "id": item_id}])
    assert listed(responses, referring) == [(item_id, "Second")]


def test_equal_requests_under_one_key_store_one_turn(running, responses):
    first, key = say(responses, "First"), {"Idempotency-Key": "once"}
    with ThreadPoolExecutor(8) as threads:
        replies = [
            *threads.map(lambda _: say(responses, "Raced?", first, extra_headers=key), "-" * 8)
        ]
    assert replies == [say(responses, "Raced?", first, extra_headers=key)] * 8
    assert stored(running.store.client).count("Raced?") == 1
    assert listed(responses, replies[0])[-1][1] == "Raced?"


def test_a_reply_that_shows_its_prompt_keeps_it(responses):
    shown = {"return_token_ids": True, "prompt_logprobs": 1}
    second = say(responses, "Second", say(responses, "First"), extra_body=shown)
    assert len(second.prompt_token_ids) == second.usage.input_tokens
    assert responses.retrieve(second.id) == second


def test_a_refused_turn_leaves_nothing(running, responses):
    first, store = say(responses, "First"), running.store.client
    holds = store.zcard("tokenmill:{conversations}:holds")
    store.config_set("maxmemory", 1)
    try:
        with pytest.raises(openai.RateLimitError, match="memory limit"):
            say(responses, "Refused?", first)
    finally:
        store.config_set("maxmemory", 0)
    thrifty = running.start_api(tenant_tokens_per_minute=["50"]).client().responses
    say(thrifty, "First")
    with pytest.raises(openai.RateLimitError, match="tokens"):
        say(thrifty, "Refused?", first)
    assert "Refused?" not in stored(store)
    assert store.zcard("tokenmill:{conversations}:holds") == holds


def test_a_response_of_release_1_is_continued(responses):
    old = responses.retrieve(IDS["response"])
    third = say(responses, "Third", say(responses, "Second", old))
    expected = [*listed(responses, old), (old.output[0].id, old.output_text)]
    assert listed(responses, third)[:-3] == expected


async def test_release_1s_functions_still_give_the_whole_input(running, responses, card):
    second = say(responses, "Second", say(responses, "First"))
    async with Store(running.redis_url) as store:
        pools = Pools(store, [ServedModel(card, {})])
        reply, _ = await released.find_response(pools, second.id, "default")
        history = await released.load_history(pools, second.id, "default")
    assert history[:-1] == input_items(reply.job, reply.view)
    assert [item["id"] for item in history[:-1]] == [id_ for id_, _ in listed(responses, second)]


async def test_a_long_conversation_is_read_and_released_in_pieces(store, server, monkeypatch):
    monkeypatch.setattr("tokenmill_api.jobs.conversations._PARTS_PER_SCRIPT", 3)
    conversations = Conversations(store)
    holds = [Hold(f"job_{number:046x}", Place("talk", f"own{number}")) for number in range(10)]
    for number, hold in enumerate(holds):
        turn = Turn(f"own{number - 1}" if number else "", b"[%d]" % number, b"[]")
        assert await conversations.hold(hold, turn, 60)
        await conversations.review_after(hold, 60 if hold is holds[-1] else 0)
    await conversations.sweep()  # none of the jobs exists, as after a crash before submitting
    assert (await conversations.read(holds[-1].place))[::2] == [b"[%d]" % n for n in range(10)]
    await conversations.release(holds[-1])
    assert server.client.keys() == []
    assert not await conversations.hold(holds[0], Turn("own9", b"[]", b"[]"), 60)


def outlives_its_first_turns(fleet, brief, lasting, model, *clients):
    """`brief` is a front end with a short retention, and `model` is that of the last turn."""
    first = say(brief, "Early?")
    second = say(brief, "Middle?", first)
    say(brief, "Aside?", second)
    last = say(lasting, "Late?", second, model=model)
    before = listed(lasting, last)

    def is_aside_forgotten():
        return conversation_keys(*clients) and "Aside?" not in stored(*clients)

    wait_for(is_aside_forgotten, "the branch to be forgotten")
    with pytest.raises(openai.NotFoundError):
        brief.retrieve(second.id)
    assert listed(lasting, last) == before and before[0][1] == "Early?"
    final = say(brief, "Final?", last)
    lasting.delete(last.id)
    assert listed(brief, final)[:5] == before
    wait_for_empty(lambda: conversation_keys(*clients), "the conversation to be forgotten")
    assert "Early?" not in stored(*clients)


@pytest.mark.slow
def test_nothing_is_left_after_the_last_retention(running, responses):
    running.store.client.delete(*running.store.client.keys("*conversation*"), "none")
    brief = running.start_api(retention_seconds=2).client().responses
    outlives_its_first_turns(running, brief, responses, MODEL, running.store.client)


@pytest.mark.slow
def test_turns_on_different_nodes_of_a_cluster(tmp_path, card):
    with Cluster(tmp_path) as cluster, Fleet(tmp_path, card, redis_url=cluster.url) as fleet:
        cluster.wait_until_up()
        owners = {
            name: cluster.first_owner(pool_prefix(pool_for(name)))
            for name in [MODEL, *ascii_lowercase]
        }
        other = next(name for name, owner in owners.items() if owner is not owners[MODEL])
        models = [f"{name}={card.folder}" for name in (MODEL, other)]
        workers = [fleet.start_worker(model=model, wait=False) for model in models]
        brief = fleet.start_api(model=models, retention_seconds=2).client().responses
        lasting = fleet.start_api(model=models).client().responses
        wait_for(lambda: all(worker.is_ready() for worker in workers), "the workers")
        clients = [node.client for node in cluster.primaries]
        outlives_its_first_turns(fleet, brief, lasting, other, *clients)
