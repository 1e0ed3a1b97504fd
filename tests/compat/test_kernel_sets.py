import torch

from tests.support.checkpoints import make_checkpoint
from tests.worker.model.driver import load, logits_alone
from tokenmill_worker.kernels.reference import forward


class StepOfRelease1(forward.TorchStep):
    norm = None

    def embed(self, table):
        return super().embed(table)

    def rotate_and_cache(self, qkv, cache, norms):
        return super().rotate_and_cache(qkv, cache, norms)


def test_a_step_written_for_release_1_runs_its_families(tmp_path, monkeypatch):
    model = load(make_checkpoint(tmp_path), kernels="torch")
    expected = logits_alone(model, [1, 2, 3])
    monkeypatch.setattr(forward, "TorchStep", StepOfRelease1)
    assert torch.equal(logits_alone(model, [1, 2, 3]), expected)
