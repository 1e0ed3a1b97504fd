"""Runs a transformers network over whole inputs, and pools its token states into vectors."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tokenmill.pooler import Mode
from tokenmill_worker.model.delegated_runner import without_cudnn_attention


class WholeInput(Protocol):
    @property
    def token_ids(self) -> list[int]: ...

    @property
    def second_start(self) -> int:
        """Where its tokens of type 1 begin."""

    @property
    def first_pooled(self) -> int: ...


class PoolingModel:
    def __init__(
        self, network: Any, modes: Sequence[Mode], head: torch.nn.Module, *, most_padding: int
    ) -> None:
        """With no `modes`, the network's own logits go to `head`."""
        self.most_padding = most_padding
        """The padding tokens that cost as much as one more pass."""
        self.is_reentrant = True
        """Whether passes may run side by side."""
        self._network = network
        self._modes = modes
        self._head = head
        config = network.config.get_text_config()
        self._pad_id = config.pad_token_id or 0
        self._has_types = getattr(config, "type_vocab_size", 0) > 1
        takes_cache = "use_cache" in inspect.signature(network.forward).parameters
        self._options = {"use_cache": False} if takes_cache else {}

    @torch.inference_mode()
    def forward(self, inputs: Sequence[WholeInput]) -> npt.NDArray[np.float32]:
        """One vector for each. They are padded on the right, where no position shifts."""
        device = self._network.device
        bounds = [(it.first_pooled, it.second_start, len(it.token_ids)) for it in inputs]
        firsts, seconds, ends = torch.tensor(bounds, device=device).T[..., None]
        longest = max(end for _, _, end in bounds)
        rows = [it.token_ids + [self._pad_id] * (longest - len(it.token_ids)) for it in inputs]
        positions = torch.arange(longest, device=device)
        is_real = positions < ends
        given = {"input_ids": torch.tensor(rows, device=device), "attention_mask": is_real.long()}
        if self._has_types:
            given["token_type_ids"] = (is_real & (positions >= seconds)).long()
        with without_cudnn_attention():
            output = self._network(**given, **self._options)[0].float()
        if self._modes:
            is_pooled = is_real & (positions >= firsts)
            output = torch.cat([_pool(mode, output, is_pooled) for mode in self._modes], dim=1)
        vectors: npt.NDArray[np.float32] = self._head(output).cpu().numpy()
        return vectors


def _pool(mode: Mode, states: Tensor, is_pooled: Tensor) -> Tensor:
    """From [inputs, tokens, width] to [inputs, width]. A row's pooled tokens are one run."""
    rows, is_left_out = torch.arange(len(states), device=states.device), ~is_pooled[..., None]
    first, count = is_pooled.long().argmax(1), is_pooled.sum(1)
    match mode:
        case "cls":
            return states[rows, first]
        case "lasttoken":
            return states[rows, first + count - 1]
        case "max":
            return states.masked_fill(is_left_out, -torch.inf).amax(1)
        case "mean":
            return states.masked_fill(is_left_out, 0).sum(1) / count[:, None]
        case "mean_sqrt_len_tokens":
            return states.masked_fill(is_left_out, 0).sum(1) / count[:, None].sqrt()
        case "weightedmean":
            places = torch.arange(1, states.shape[1] + 1, device=states.device)
            weights = (is_pooled * places)[..., None]
            return (states.masked_fill(is_left_out, 0) * weights).sum(1) / weights.sum(1)
