"""How a step's attention is shared out among programs."""

from random import Random

import numpy as np
import pytest
import torch

from tokenmill_worker.kernels.gpu.splits import split_tiles

NO_WINDOW = 2**30


def plan(device, runs, window, num_shares, least_share=64):
    """An empty run is a tile that only fills a graph. Returns each tile's number of parts."""
    words = [(0, len(run), run.start, 0) for run in runs]
    tiles = torch.tensor(words, dtype=torch.int32, device=device).flatten()
    splits = split_tiles(tiles, window, num_shares, least_share)
    owners, expected = splits.owners.cpu().numpy(), np.full(len(splits.owners), -1)
    for tile, (first, count) in enumerate(splits.spans.tolist()):
        assert (owners[first : first + count] == tile).sum() == count
        assert count <= 1 or first + count <= splits.most_split_parts
        expected[first : first + count] = tile
    assert (owners == expected).all()
    return splits.spans[:, 1].tolist()


@pytest.mark.parametrize("seed", range(12))
def test_no_part_has_more_than_a_share_of_the_keys(device, seed):
    random = Random(seed)
    starts = [int(2 ** random.uniform(0, 17)) for _ in range(random.choice([1, 5, 40, 300]))]
    runs = [range(start, start + random.randint(1, 16)) for start in starts]
    runs += [range(0)] * random.randint(0, 3)
    window, num_shares = random.choice([NO_WINDOW, 4096]), random.choice([1, 7, 49, 400])
    keys = [run.stop - max(run.start - window + 1, 0) for run in runs]
    share = sum(keys) / num_shares + 64
    for count, parts in zip(keys, plan(device, runs, window, num_shares), strict=True):
        assert count <= parts * share and parts <= -(-count // 64)


def test_a_long_sequence_among_short_ones_gets_most_of_the_card(device):
    runs = [range(512, 513)] * 63 + [range(100_000, 100_001)]
    *short, long = plan(device, runs, NO_WINDOW, num_shares=49)
    assert set(short) == {1} and long == 37


def test_keys_outside_the_window_are_no_work(device):
    runs = [range(512, 513)] * 63 + [range(100_000, 100_001)]
    assert set(plan(device, runs, 512, num_shares=49)) == {1}
