import re

import torch

from tests.support.checkpoints import make_checkpoint
from tokenmill_worker.model.checkpoint import weights_digest


def test_the_digest_is_the_same_wherever_and_however_the_weights_lie(tmp_path):
    digest = weights_digest(make_checkpoint(tmp_path / "whole"))
    assert re.fullmatch("[0-9a-f]{16}", digest)
    assert weights_digest(make_checkpoint(tmp_path / "sharded", shards=3)) == digest


def test_other_weights_have_another_digest(tmp_path):
    variants = [{}, {"seed": 1}, {"dtype": torch.float16}, {"num_hidden_layers": 3}]
    folders = [make_checkpoint(tmp_path / str(n), **options) for n, options in enumerate(variants)]
    assert len({weights_digest(folder) for folder in folders}) == len(variants)
