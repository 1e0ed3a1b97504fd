import signal

from tests.ops.serving import is_gone, serving
from tests.ops.test_serve import count_output_tokens, submit


def test_serve_replaces_a_frozen_worker(tmp_path, model_flag):
    with serving(tmp_path, model_flag, "--lease-seconds=1", "--stall-seconds=1") as fleet:
        assert fleet.url
        [frozen] = fleet.children("worker")
        frozen.send_signal(signal.SIGSTOP)
        assert count_output_tokens(fleet.url, submit(fleet.url, 4)) == 4
        assert is_gone(frozen)
