import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill_worker.scheduling.blocks import BlockPool
from tokenmill_worker.scheduling.scheduler import Scheduler
from tokenmill_worker.scheduling.sequence import Group, Sequence


class Bench:
    """Plays the engine, on a cache whose every slot holds the salt and prefix written there."""

    def __init__(
        self, num_blocks=1024, block_size=4, max_batch=8, max_step_tokens=256, per_stream=0
    ):
        self.pool = BlockPool(num_blocks, block_size)
        self.scheduler = Scheduler(
            self.pool,
            max_batch=max_batch,
            max_step_tokens=max_step_tokens,
            prompt_tokens_per_stream=per_stream,
        )
        self.max_step_tokens = max_step_tokens
        self.final_lengths = {}
        self._cache = {}
        self._arrivals = itertools.count()

    def add(self, token_ids, *, priority=0, salt=b"", copies=1, output=50):
        group = Group(priority, next(self._arrivals), salt)
        for _ in range(copies):
            sequence = Sequence(group, list(token_ids))
            self.final_lengths[sequence] = len(token_ids) + output
            self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.final_lengths[sequence]
        self.scheduler.remove(sequence)

    def step(self):
        """How many tokens each sequence computed."""
        chunks = self.scheduler.schedule()
        self._check_blocks()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.max_step_tokens
        for chunk in chunks:
            for position in range(chunk.start, chunk.end):
                slot, prefix = self._entry(chunk.sequence, position)
                self._cache[slot] = prefix
        for chunk in chunks:
            self._advance(chunk)
        return {chunk.sequence: chunk.end - chunk.start for chunk in chunks}

    def _advance(self, chunk):
        sequence = chunk.sequence
        assert sequence.running
        assert sequence.num_computed_tokens == chunk.start < chunk.end
        for position in range(chunk.end):
            slot, prefix = self._entry(sequence, position)
            assert self._cache[slot] == prefix
        self.pool.commit(sequence, chunk.end)
        if chunk.end == self.final_lengths[sequence]:
            self.remove(sequence)
        elif chunk.end == len(sequence.token_ids):
            sequence.token_ids.append(sequence.group.arrival % 2)

    def _entry(self, sequence, position):
        index, offset = divmod(position, self.pool.block_size)
        prefix = sequence.group.salt, sequence.token_ids[: position + 1]
        return (sequence.blocks[index], offset), prefix

    def _check_blocks(self):
        running = [sequence for sequence in self.final_lengths if sequence.running]
        assert len(running) == self.scheduler.num_running <= self.scheduler.max_batch
        holders = Counter(block for sequence in self.final_lengths for block in sequence.blocks)
        assert len(holders) + self.pool.num_available == self.pool.num_blocks
        for sequence in running:
            unwritten = sequence.blocks[sequence.num_computed_tokens // self.pool.block_size :]
            assert all(holders[block] == 1 for block in unwritten)


ARRIVAL = st.fixed_dictionaries(
    {
        "token_ids": st.lists(st.integers(0, 1), min_size=1, max_size=14),
        "priority": st.integers(0, 2),
        "salt": st.sampled_from([b"", b"x"]),
        "copies": st.integers(1, 4),
        "output": st.integers(0, 10),
    }
)


@settings(max_examples=200)
@given(
    actions=st.lists(st.tuples(ARRIVAL, st.integers(0, 4), st.booleans()), max_size=10),
    block_size=st.sampled_from([1, 2, 4]),
    cache_tokens=st.integers(24, 60),
    max_batch=st.integers(1, 6),
    max_step_tokens=st.integers(1, 20),
    per_stream=st.integers(0, 1),
)
def test_all_work_finishes_on_its_own_keys_and_no_block_leaks(
    actions, block_size, cache_tokens, max_batch, max_step_tokens, per_stream
):
    bench = Bench(cache_tokens // block_size, block_size, max_batch, max_step_tokens, per_stream)
    for arrival, num_steps, cancelled in actions:
        sequence = bench.add(**arrival)
        for _ in range(num_steps):
            bench.step()
        if cancelled and sequence in bench.final_lengths:
            bench.remove(sequence)
    for _ in range(5000):
        if not bench.step():
            break
    assert not bench.final_lengths
    assert bench.pool.num_available == bench.pool.num_blocks


def test_decodes_go_first_then_prefill_in_arrival_order():
    bench = Bench(max_step_tokens=32)
    decoding = bench.add([1])
    bench.step()
    first, second = bench.add([2] * 50), bench.add([3] * 50)
    assert bench.step() == {decoding: 1, first: 31}
    assert bench.step() == {decoding: 1, first: 19, second: 12}


@pytest.mark.parametrize("priority", [0, 2])
def test_a_prompt_is_read_in_short_steps_only_while_a_stream_flows(priority):
    bench = Bench(per_stream=4)
    stream = bench.add([1])
    bench.step()
    long = bench.add([2] * 600, priority=priority)
    assert bench.step() == bench.step() == {stream: 1, long: 32}
    bench.remove(stream)
    assert bench.step() == {long: 64 if priority else 256}


def test_a_reply_that_nobody_waits_for_does_not_shorten_steps():
    bench = Bench(per_stream=4)
    bulk = bench.add([1], priority=2)
    bench.step()
    urgent = bench.add([2] * 200)
    assert bench.step() == {urgent: 200, bulk: 1}


@pytest.mark.parametrize(("crowd", "prompt_tokens"), [(5, 32), (20, 80), (100, 128)])
def test_a_crowd_of_streams_reads_its_prompts_faster(crowd, prompt_tokens):
    bench = Bench(max_batch=32, per_stream=4)
    stream = bench.add([1])
    bench.step()
    first = bench.add([2] * 200)
    for number in range(crowd - 2):
        bench.add([3 + number] * 200)
    bench.add([0] * 200, priority=2, copies=30)
    assert bench.step() == {stream: 1, first: prompt_tokens}


def test_background_prefill_runs_in_short_steps_and_waits_for_urgent_prefill():
    bench = Bench()
    decoding, long = bench.add([1], priority=2), bench.add([2] * 300, priority=2)
    assert bench.step() == {decoding: 1, long: 63}
    urgent = bench.add([3] * 128)
    assert bench.step() == {urgent: 128, decoding: 1}
    assert bench.step() == {urgent: 1, decoding: 1, long: 64}


def test_urgent_work_takes_blocks_from_the_least_urgent():
    bench = Bench(num_blocks=8)
    background, batch = bench.add([1] * 13, priority=1), bench.add([2] * 13, priority=2)
    bench.step()
    assert bench.step() == {background: 1, batch: 13}
    urgent = bench.add([3] * 13)
    assert bench.step() == {urgent: 13, background: 1}


def test_an_equal_waits_for_blocks_and_nothing_overtakes_it():
    bench = Bench(num_blocks=8)
    first, long, short = bench.add([1] * 13, output=1), bench.add([2] * 24), bench.add([3] * 2)
    assert [bench.step(), bench.step()] == [{first: 13}, {first: 1}]
    assert bench.step() == {long: 24, short: 2}
    assert bench.scheduler.num_preemptions == 0


def test_groups_of_one_priority_share_the_places_evenly():
    bench = Bench(max_batch=6)
    for token_id in range(3):
        bench.add([token_id], copies=6)
        places = Counter(sequence.group for sequence in bench.step())
        assert list(places.values()) == [6 // (token_id + 1)] * (token_id + 1)


def test_the_least_recently_used_prefix_is_evicted_from_its_tail():
    bench = Bench(num_blocks=8)

    def num_cached(token_ids):
        sequence = bench.add(token_ids, output=0)
        bench.step()
        return sequence.num_cached_tokens

    old, recent = [1] * 13, [2] * 13
    assert [num_cached(recent), num_cached(old), num_cached(recent)] == [0, 0, 12]
    num_cached([3] * 8)
    assert [num_cached(recent), num_cached(old)] == [12, 8]


def test_endless_urgent_prefill_starves_no_lower_priority():
    bench = Bench(max_batch=64)
    lower = [bench.add(range(priority, 100), priority=priority) for priority in (1, 2)]
    for step in range(40):
        bench.add(range(1000 * (step + 1), 1000 * (step + 1) + 300), output=1)
        bench.step()
    assert all(len(sequence.token_ids) > 100 for sequence in lower)
