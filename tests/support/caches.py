"""Fills the caches that all test processes share, before several of them start at once.

Each would otherwise download the model and compile every kernel, within some test's time limit.
Numba can also mix up a kernel's signatures when two processes add them to its cache together.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import EMBEDDER, MODEL, RERANKER

ROOT = Path(__file__).parents[2]


def fill_caches():
    """A part that fails prints why, and the tests that need it then fail by themselves."""
    parts = [subprocess.Popen([sys.executable, "-m", __name__, name], cwd=ROOT) for name in _PARTS]
    for part in parts:
        part.wait()


def _download():
    from tests.support.templates import real_templates
    from tokenmill.catalog import open_model

    for name in (MODEL, EMBEDDER, RERANKER):
        open_model(name, weights=True)
    real_templates()


def _compile_sampler():
    from harness.scripted import ScriptedModel
    from tests.support.checkpoints import make_checkpoint
    from tokenmill.catalog import open_model
    from tokenmill.settings import WorkerSettings
    from tokenmill_worker.engine.build import build_engine

    with tempfile.TemporaryDirectory() as folder:
        card = open_model(str(make_checkpoint(Path(folder))))
        build_engine(card, WorkerSettings(), "cpu", lambda *_, **__: ScriptedModel(card))


def _compile_forward_pass():
    import torch

    from tests.support.checkpoints import make_checkpoint
    from tests.worker.model.driver import load, logits_alone

    for dtype, quantize in [
        (torch.bfloat16, None),
        (torch.bfloat16, "int8"),
        (torch.float16, None),
        (torch.float32, None),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            logits_alone(load(make_checkpoint(Path(folder), dtype=dtype), quantize=quantize), [1])


# The two sets of kernels share none but the team's, which has one signature.
_PARTS = {"files": _download, "sampler": _compile_sampler, "forward": _compile_forward_pass}

if __name__ == "__main__":
    _PARTS[sys.argv[1]]()
