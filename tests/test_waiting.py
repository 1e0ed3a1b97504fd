"""A wait that times out says what it saw, since a rare failure may not come again."""

import pytest

from harness.waiting import wait_for_at_most, wait_for_equal


@pytest.mark.parametrize(
    ("wait", "value", "wanted", "message"),
    [
        (wait_for_equal, {"kept", "new"}, {"kept", "old"}, "extra ['new'], missing ['old']"),
        (wait_for_equal, [4, 3], [4, 4], "wanted [4, 4], got [4, 3]"),
        (wait_for_at_most, 3, 2, "wanted at most 2, got 3"),
        (wait_for_at_most, ["left"], 0, "wanted at most 0, got 1:\n['left']"),
    ],
)
def test_a_timeout_says_what_differs(wait, value, wanted, message):
    wait(lambda: wanted, wanted, "it", seconds=0)
    with pytest.raises(TimeoutError) as timeout:
        wait(lambda: value, wanted, "it", seconds=0)
    assert str(timeout.value) == f"gave up waiting for it: {message}"
