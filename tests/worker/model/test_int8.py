import json.decoder
import pydoc_data.topics
from pathlib import Path

import torch

from tests.worker.model.driver import load, logits_alone
from tokenmill_worker.kernels.quantization import GROUP, round_to_int8


def test_int8_stays_close_to_float32_on_prose_and_code(card):
    texts = [pydoc_data.topics.topics["naming"], Path(json.decoder.__file__).read_text()]
    samples = [card.tokenizer.encode(text, add_special_tokens=False)[:512] for text in texts]

    def logprobs(model):
        return torch.cat([logits_alone(model, tokens).log_softmax(-1) for tokens in samples])

    exact, rounded = logprobs(load(card.folder)), logprobs(load(card.folder, quantize="int8"))
    divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
    agreement = (exact.argmax(-1) == rounded.argmax(-1)).float().mean()
    assert 0 < divergence < 0.005
    assert agreement >= 0.97


def test_an_outlier_costs_only_its_own_group_precision():
    weight = torch.randn((3, 3 * GROUP + 5), generator=torch.Generator().manual_seed(0))
    weight[0, 0] = 1000
    weight[1] = 0
    rounded = round_to_int8(weight)
    assert (rounded - weight)[:, GROUP:].abs().max() < 0.02
    assert not rounded[1].any()
