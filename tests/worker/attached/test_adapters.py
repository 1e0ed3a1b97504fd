"""The adapters for vLLM, SGLang and TensorRT-LLM, against stand-ins for their servers."""

import asyncio
import json
from collections import Counter
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

import pytest

from harness.stand_ins.options import Flaw, Options
from harness.stand_ins.registry import STAND_INS
from tokenmill.grammar import json_grammar, regex_grammar
from tokenmill_worker.attached.adapter import Call
from tokenmill_worker.attached.adapters.registry import ADAPTERS
from tokenmill_worker.attached.client import EngineClient, EngineError, Refusal

PROMPT = list(range(500, 540))
CALL = Call(prompt=PROMPT, max_tokens=24)
DRAWN = replace(CALL, temperature=1.0)
SCHEMA = {
    "type": "object",
    "properties": {"ripe": {"type": "boolean"}},
    "required": ["ripe"],
    "additionalProperties": False,
}
SERVERS = {
    "vllm": ("vllm", {}),
    "sglang": ("sglang", {}),
    "sglang-incremental": ("sglang", {"incremental": True, "grammar_backend": "llguidance"}),
    "trtllm": ("trtllm", {}),
}

every = pytest.mark.parametrize("name", SERVERS)
all_but_trtllm = pytest.mark.parametrize("name", [each for each in SERVERS if each != "trtllm"])


@pytest.fixture
async def attach(card):
    async with AsyncExitStack() as stack:

        async def attach(name, *, key=None, **options):
            engine, usual = SERVERS[name]
            stand_in = STAND_INS[engine](card, Options(**usual | options))
            client = EngineClient(await stack.enter_async_context(stand_in.serve()), key)
            stack.push_async_callback(client.close)
            adapter = ADAPTERS[engine](client, card.tokenizer)
            await adapter.describe()
            return stand_in, adapter

        yield attach


async def chunks_of(adapter, call):
    return [chunk async for chunk in adapter.generate(call)]


async def ids_of(adapter, call):
    return [each for chunk in await chunks_of(adapter, call) for each in chunk.token_ids]


def expected_greedy(model, call):
    """By tokenmill's own rules. The bias and the repetition penalty are never used together."""
    output = []
    for _ in range(call.max_tokens):
        logits = model.logits([*call.prompt, *output])
        for each in {*call.prompt, *output}:
            logits[each] *= call.repetition_penalty ** (-1 if logits[each] > 0 else 1)
        for each, count in Counter(output).items():
            logits[each] -= call.presence_penalty + call.frequency_penalty * count
        for each, bias in call.bias.items():
            logits[each] += bias
        best = max(call.allowed, key=logits.__getitem__) if call.allowed else logits.argmax()
        output.append(int(best))
    return output


@every
async def test_greedy_ids_are_the_models_and_a_replay_continues_them(attach, name):
    stand_in, adapter = await attach(name)
    expected = stand_in.model.greedy(PROMPT, 24)
    chunks = [chunk for chunk in await chunks_of(adapter, CALL) if chunk.token_ids]
    assert [each for chunk in chunks for each in chunk.token_ids] == expected
    assert [chunk.is_last for chunk in chunks] == [False] * 23 + [True]
    assert await ids_of(adapter, Call(prompt=PROMPT + expected[:9], max_tokens=15)) == expected[9:]


@every
async def test_the_id_that_stops_a_request_arrives(attach, card, name):
    _, adapter = await attach(name)
    for eos in card.eos_token_ids:
        call = Call(prompt=PROMPT, max_tokens=3, allowed=[eos])
        assert await ids_of(adapter, call) == [eos]
        assert await ids_of(adapter, replace(call, ignore_eos=True)) == [eos] * 3


@every
async def test_ids_inside_a_character_arrive(attach, card, name):
    _, adapter = await attach(name)
    lead = card.tokenizer.id_of(b"\xf0")
    assert await ids_of(adapter, Call(prompt=PROMPT, max_tokens=3, allowed=[lead])) == [lead] * 3


@every
async def test_detokenizing_tells_another_tokenizer_from_ours(attach, card, name):
    stand_in, adapter = await attach(name)
    token_ids = [*card.tokenizer.encode("a 🦀 mill.\n", add_special_tokens=False), 2, 40_000]
    assert await adapter.detokenize(token_ids) == card.tokenizer.decode(token_ids)
    stand_in.flaws.add(Flaw.OTHER_TOKENIZER)
    assert await adapter.detokenize(token_ids) != card.tokenizer.decode(token_ids)


@every
async def test_penalties_leave_out_the_prompt(attach, name):
    stand_in, adapter = await attach(name)
    prompt = stand_in.model.palette[::2].tolist()
    call = Call(prompt=prompt, max_tokens=24, presence_penalty=1.0, frequency_penalty=0.5)
    assert await ids_of(adapter, call) == expected_greedy(stand_in.model, call)


@every
async def test_a_bias_holds_among_allowed_ids_and_beyond_an_engines_range(attach, name):
    stand_in, adapter = await attach(name)
    first, second, third, *_ = stand_in.model.palette.tolist()
    for call in (
        replace(CALL, bias={first: 3.0, stand_in.model.greedy(PROMPT, 1)[0]: -1000.0}),
        replace(CALL, allowed=[first, second, third], bias={first: 1.0, third: -100.0, 700: 100.0}),
    ):
        assert await ids_of(adapter, call) == expected_greedy(stand_in.model, call)


@pytest.mark.parametrize("name", ["vllm", "trtllm"])
async def test_the_repetition_penalty_counts_the_prompt(attach, name):
    stand_in, adapter = await attach(name)
    call = Call(prompt=stand_in.model.palette[::2].tolist(), max_tokens=24, repetition_penalty=1.5)
    assert await ids_of(adapter, call) == expected_greedy(stand_in.model, call)


async def test_trtllm_lifts_allowed_ids_alike_under_a_repetition_penalty(attach):
    stand_in, adapter = await attach("trtllm")
    palette = stand_in.model.palette.tolist()
    call = Call(prompt=palette[::2], max_tokens=24, repetition_penalty=1.2, allowed=palette)
    output = []
    while len(output) < call.max_tokens:
        output += await ids_of(adapter, replace(call, prompt=[*call.prompt, *output]))
    assert output == expected_greedy(stand_in.model, call)


@every
async def test_only_a_seed_repeats_a_draw(attach, name):
    _, adapter = await attach(name, deterministic=True)
    seeded = await ids_of(adapter, replace(DRAWN, seed=0))
    assert seeded == await ids_of(adapter, replace(DRAWN, seed=0))
    assert seeded != await ids_of(adapter, replace(DRAWN, seed=1))
    assert await ids_of(adapter, DRAWN) != await ids_of(adapter, DRAWN)


@every
@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}], ids=str)
async def test_each_filter_is_sent(attach, name, narrowest):
    stand_in, adapter = await attach(name)
    assert await ids_of(adapter, replace(DRAWN, **narrowest)) == stand_in.model.greedy(PROMPT, 24)


@all_but_trtllm
@pytest.mark.parametrize("count", [0, 3])
async def test_logprobs_of_a_reply_and_of_a_prompt_are_the_models(attach, name, count):
    stand_in, adapter = await attach(name)
    call = Call(prompt=PROMPT[:1], max_tokens=5, logprobs=count)
    context = PROMPT[:1] + stand_in.model.greedy(call.prompt, 5)
    drawn = [each for chunk in await chunks_of(adapter, call) for each in chunk.logprobs]
    for found in drawn, await adapter.score(replace(call, prompt=context, max_tokens=1)):
        assert len(found) == 5
        for place, position in enumerate(found, 1):
            expected = stand_in.model.logprobs(context[:place])
            assert position.logprob == pytest.approx(expected[context[place]])
            assert position.top_ids == (-expected).argsort()[:count].tolist()
            assert position.top_logprobs == pytest.approx(expected[position.top_ids])


@every
async def test_cached_tokens_are_reported_and_a_salt_keeps_them_apart(attach, name):
    _, adapter = await attach(name)

    async def cached(salt):
        chunks = await chunks_of(adapter, replace(CALL, salt=salt))
        return {chunk.cached_tokens for chunk in chunks} - {None}

    assert [await cached("aa"), await cached("aa")] == [{0}, {32}]
    assert await cached("bb") == ({32} if name == "trtllm" else {0})


@all_but_trtllm
async def test_the_stated_context_can_be_filled_from_any_point(attach, name):
    _, adapter = await attach(name, context=64)
    length = (await adapter.describe()).context_length
    for size in (1, length - 1):
        call = Call(prompt=[500] * size, max_tokens=length - size)
        assert len(await ids_of(adapter, call)) == length - size


@every
async def test_a_prompt_beyond_the_context_is_refused(attach, name):
    _, adapter = await attach(name, context=32)
    with pytest.raises(Refusal):
        await ids_of(adapter, CALL)


@every
async def test_hanging_up_frees_the_engine(attach, name):
    stand_in, adapter = await attach(name, token_seconds=0.01, context=100_000)
    async with aclosing(adapter.generate(replace(CALL, max_tokens=50_000))) as chunks:
        await anext(chunks)
        assert await adapter.count_requests() == (None if name == "trtllm" else 1)
    async with asyncio.timeout(30):
        while stand_in.engine.num_running:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert not await adapter.count_requests()


@every
async def test_a_failure_is_no_refusal_and_repeats_no_token(attach, name):
    stand_in, adapter = await attach(name)
    stand_in.fail_with_503()
    stand_in.fail_in_stream(after_tokens=3)
    for count in (0, 3):
        received = []
        with pytest.raises(EngineError) as caught:
            async for chunk in adapter.generate(CALL):
                received += chunk.token_ids
        assert not isinstance(caught.value, Refusal)
        assert received == stand_in.model.greedy(PROMPT, count)
    assert len(await ids_of(adapter, CALL)) == 24


@every
async def test_an_engine_is_identified_only_while_it_is_ready(attach, name):
    stand_in, adapter = await attach(name)
    _, other = await attach(name, weights=1)
    assert await adapter.identify() != await other.identify()
    stand_in.is_ready = False
    with pytest.raises(EngineError):
        await adapter.identify()


@every
async def test_the_key_is_sent(attach, name):
    _, adapter = await attach(name, api_key="right", key="right")
    assert await ids_of(adapter, CALL)
    with pytest.raises(EngineError) as caught:
        await attach(name, api_key="right", key="wrong")
    assert caught.value.status == 401


@all_but_trtllm
async def test_an_engine_follows_a_schema_itself(attach, card, name):
    _, adapter = await attach(name)
    *token_ids, last = await ids_of(adapter, replace(CALL, grammar=json_grammar(SCHEMA)))
    assert last in card.eos_token_ids
    assert list(json.loads(card.tokenizer.decode(token_ids))) == ["ripe"]


@pytest.mark.parametrize(
    ("name", "grammar"),
    [
        ("sglang", regex_grammar("[xyz]+")),
        ("trtllm", json_grammar(SCHEMA)),
    ],
    ids=["lark-on-xgrammar", "trtllm"],
)
async def test_a_grammar_that_an_engine_may_not_take_is_left_out(attach, name, grammar):
    stand_in, adapter = await attach(name)
    found = await ids_of(adapter, replace(CALL, grammar=grammar))
    assert found == stand_in.model.greedy(PROMPT, 24)


@all_but_trtllm
async def test_a_grammar_that_does_not_compile_is_refused(attach, name):
    _, adapter = await attach(name)
    with pytest.raises(Refusal):
        await ids_of(adapter, replace(CALL, grammar=json_grammar({"type": "fruit"})))


@pytest.mark.parametrize("name", ["sglang", "trtllm"])
async def test_capacity_comes_from_the_engine(attach, name):
    _, adapter = await attach(name, max_sequences=7)
    assert (await adapter.describe()).max_sequences == 7


async def test_an_old_trtllm_is_refused(attach):
    stand_in, adapter = await attach("trtllm")
    for stand_in.version in ("1.3.0rc26", "1.3.0", "1.10.0rc1.post1"):
        await adapter.describe()
    for stand_in.version in ("1.2.1", "1.3.0rc9"):
        with pytest.raises(Refusal, match="or later"):
            await adapter.describe()
