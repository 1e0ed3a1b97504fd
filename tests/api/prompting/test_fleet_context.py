import pytest

from tokenmill_api.prompting.fleet_context import FleetContext


@pytest.mark.parametrize(
    ("memory_seconds", "seen", "length", "limit"),
    [
        (0, [], 8192, 8192),
        (0, [65536], 8192, 8192),
        (0, [4096, 2048], 2048, 2048),
        (0, [2048, 4096], 4096, 4096),
        (0, [2048, None], 2048, 8192),
        (600, [4096, 2048], 4096, 4096),
        (600, [2048, None], 2048, 2048),
    ],
)
def test_it_follows_the_largest_worker(memory_seconds, seen, length, limit):
    context = FleetContext(8192, memory_seconds)
    for largest in seen:
        context.observe(largest)
    assert (context.length, context.limit) == (length, limit)
