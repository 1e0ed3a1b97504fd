"""Launches the sampler's kernels: one copy to the device for a step, and one back."""

import numpy as np
import torch
import triton

from tokenmill_worker.kernels.gpu.inputs import upload
from tokenmill_worker.kernels.gpu.sampling.kernels import draw_tokens, edit_logits, update_slots
from tokenmill_worker.kernels.gpu.sources import KernelSource, describe
from tokenmill_worker.kernels.sampling import SlotTable, Step, Words

BLOCK = 4096  # the released default of `block`, which _WIDEST_BLOCK limits
NUM_WARPS = 16
# Four logits a thread. With eight, the kernels that read a row spill out of their registers.
_WIDEST_BLOCK = 2048


def kernel_sources(vocab_size: int = 128_256) -> list[KernelSource]:
    types = {"logits": "*fp32", "raw_copies": "*fp32", "scratch": "*i64"}
    types |= dict.fromkeys(["table", "places", "words", "draws", "masks", "results"], "*i32")
    types |= dict.fromkeys(["num_changes", "slot_words", "result_words"], "i32")
    options = _sizes(vocab_size, _WIDEST_BLOCK) | {"num_warps": NUM_WARPS}
    return [describe(kernel, types, options) for kernel in (update_slots, edit_logits, draw_tokens)]


class TritonSampling:
    """On "cpu" it needs TRITON_INTERPRET=1.

    `block` is an upper limit on the logits read at a time. Tests shrink it to make short rows hard.
    """

    def __init__(self, device: str = "cuda", *, block: int = BLOCK) -> None:
        self._block = min(block, _WIDEST_BLOCK)
        self._device = torch.device(device)
        self._mirrored: Words | None = None
        self._table = torch.empty(0)
        self._results = _Buffer(torch.int32, self._device)
        self._raw_copies = _Buffer(torch.float32, self._device)
        self._scratch = _Buffer(torch.int64, self._device)
        # A step ends by waiting for its results, so the next may overwrite this at once.
        pinned = self._device.type == "cuda"
        self._host_results = _Buffer(torch.int32, torch.device("cpu"), pinned=pinned)

    def sample(self, logits: torch.Tensor, table: SlotTable, step: Step) -> Words:
        vocab_size, slot_words, block = logits.shape[1], table.words.shape[1], self._block
        num_draws, result_words = step.result_shape
        places = self._changed_places(table)
        inputs = [step.draws, step.masks, places, table.words.ravel()[places]]
        draws, masks, *changes = upload(inputs, self._device)
        raw_copies = self._raw_copies.take(max(step.num_raw_copies * vocab_size, 1))
        shared = logits, raw_copies, self._table, draws
        if len(places):
            update_slots[(triton.cdiv(len(places), block),)](
                self._table, *changes, len(places), block, num_warps=NUM_WARPS
            )
        if step.has_edits:
            edit_logits[(num_draws,)](
                *shared, masks, slot_words, vocab_size, block, num_warps=NUM_WARPS
            )
        if step.after_edits:
            step.after_edits()
        results = self._results.take(num_draws * result_words)
        draw_tokens[(num_draws,)](
            *shared,
            self._scratch.take(num_draws * block),
            results,
            slot_words,
            result_words,
            **_sizes(vocab_size, block),
            num_warps=NUM_WARPS,
        )
        returned: Words = self._host_results.take(len(results)).copy_(results).numpy()
        return returned.reshape(step.result_shape)

    def _changed_places(self, table: SlotTable) -> Words:
        """The flat indices of the words that the device lacks. A grown table is copied whole."""
        if table.words is not self._mirrored:
            self._table = torch.from_numpy(table.words).to(self._device, copy=True)
            self._mirrored = table.words
        elif table.changes:
            slots, starts, lengths = np.array(table.changes).T
            firsts = slots * table.words.shape[1] + starts - (lengths.cumsum() - lengths)
            places: Words = (firsts.repeat(lengths) + np.arange(lengths.sum())).astype(np.int32)
            return places
        return np.empty(0, np.int32)


class _Buffer:
    """Memory that is reused from step to step, and grows by doubling."""

    def __init__(self, dtype: torch.dtype, device: torch.device, *, pinned: bool = False) -> None:
        self._pinned = pinned
        self._memory = torch.empty(0, dtype=dtype, device=device)

    def take(self, size: int) -> torch.Tensor:
        if size > len(self._memory):
            old = self._memory
            # A tensor made in inference mode could not be written outside it later.
            with torch.inference_mode(False):
                self._memory = old.new_empty(max(size, 2 * len(old)), pin_memory=self._pinned)
        return self._memory[:size]


def _sizes(vocab_size: int, block: int) -> dict[str, int]:
    depth = max(triton.next_power_of_2(triton.cdiv(vocab_size, block)), 2)
    return {"VOCAB": vocab_size, "BLOCK": block, "DEPTH": depth}
