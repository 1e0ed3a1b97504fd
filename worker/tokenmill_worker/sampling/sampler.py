"""Turns a batch of logits into tokens, each row by its own parameters, in this order:

1. the grammar's mask
2. allowed ids, logit bias, min_tokens
3. the repetition penalty, then the frequency and presence penalties
4. bad words
5. logits processors, in the order that the operator named them
6. temperature
7. min-p, then top-k, then top-p over what those two leave
8. the draw

Raw logprobs are those before step 1, and processed ones those after step 7. A ban is final, so
the kernels are free to apply all of them early. `kernels.sampling` defines steps 6 to 8 exactly.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, cast

import numpy as np
import torch

from tokenmill.catalog import ModelCard
from tokenmill.events import Logprobs
from tokenmill.params import SamplingParams
from tokenmill_worker.kernels import sampling as layout
from tokenmill_worker.kernels.reference.sampling import TorchSampling
from tokenmill_worker.kernels.sampling import NONE, SamplingKernels, SlotTable, Step, Words
from tokenmill_worker.sampling.allowance import Allowance
from tokenmill_worker.sampling.deferral import Deferrals
from tokenmill_worker.sampling.interface import Deferred, Draw, Outcome, RowFailure, Slot
from tokenmill_worker.sampling.processors import Processors
from tokenmill_worker.sampling.rows import copy_rows
from tokenmill_worker.sampling.slots import FailedSlot, OpenSlot, mask_words
from tokenmill_worker.sampling.structured import GrammarCompiler
from tokenmill_worker.selfcheck.comparison import report_fallbacks
from tokenmill_worker.selfcheck.sampling import compare_sampler

_FAULTS = {
    layout.INVALID_LOGITS: RowFailure("invalid_logits", "the logits hold NaN or infinity"),
    layout.NOTHING_TO_DRAW: RowFailure(
        "no_token_allowed", "the request's constraints together rule out every token"
    ),
}


def create_sampler(
    card: ModelCard,
    *,
    device: Literal["cpu", "cuda"] = "cpu",
    kernels: Literal["auto", "torch"] = "auto",
    processors: Sequence[str] = (),
    max_batch: int = 32,
    threads: int | None = None,
) -> "BatchSampler":
    """`threads` bounds the CPU kernels. By default they use every core that the process may."""
    make_tuned = partial(tuned_kernels, device, threads)
    fallbacks = []
    if kernels == "auto" and device == "cuda":
        comparison = compare_sampler(make_tuned, card.vocab_size, torch.device(device))
        fallbacks = report_fallbacks([comparison])
    chosen = TorchSampling() if kernels == "torch" or fallbacks else make_tuned()
    return BatchSampler(
        card, chosen, processors=processors, max_batch=max_batch, fallbacks=fallbacks
    )


def tuned_kernels(device: Literal["cpu", "cuda"], threads: int | None = None) -> SamplingKernels:
    # Each compiler is slow to import, and Triton may not be installed.
    if device == "cpu":
        from tokenmill_worker.kernels.cpu.sampling import NumbaSampling

        return NumbaSampling(threads)
    from tokenmill_worker.kernels.gpu.sampling.backend import TritonSampling

    return TritonSampling(device)


class BatchSampler:
    """For one thread. `max_batch` is a hint: any number of slots may be open."""

    def __init__(
        self,
        card: ModelCard,
        kernels: SamplingKernels,
        *,
        processors: Sequence[str] = (),
        max_batch: int = 32,
        fallbacks: Sequence[str] = (),
    ) -> None:
        self.fallbacks = fallbacks
        """What failed its check on the device, and is not in use."""
        self._kernels = kernels
        self._vocab_size = card.vocab_size
        self._eos_token_ids = card.eos_token_ids
        self._table = SlotTable(max_batch + 1)  # one more for scoring
        self._processors = Processors(card, processors)
        self.plugins = self._processors.names
        self._grammars = GrammarCompiler(card)
        self._deferrals = Deferrals(self._processors, self._grammars)
        self._no_masks = np.empty((0, mask_words(card.vocab_size)), np.int32)

    def open(self, params: SamplingParams, choice: int, prompt: Sequence[int]) -> Slot:
        return self._open(params, choice, prompt, None)

    def open_deferrable(self, params: SamplingParams, choice: int, prompt: Sequence[int]) -> Slot:
        """The choices that are opened with one `params` object count as one job."""
        return self._open(params, choice, prompt, self._deferrals.allowance_for(params))

    def _open(
        self,
        params: SamplingParams,
        choice: int,
        prompt: Sequence[int],
        allowance: Allowance | None,
    ) -> Slot:
        history = self._processors.open(params.processors, prompt) if params.processors else None
        if isinstance(history, RowFailure):
            return FailedSlot(history)
        try:
            return OpenSlot(
                self._table,
                params,
                choice,
                prompt,
                vocab_size=self._vocab_size,
                eos_token_ids=self._eos_token_ids,
                constraint=None if params.grammar is None else self._grammars.start(params.grammar),
                history=history,
                allowance=allowance,
            )
        except ValueError as error:
            return FailedSlot(RowFailure("invalid_parameters", str(error)))

    def sample(
        self, logits: torch.Tensor, rows: Sequence[int], slots: Sequence[Slot]
    ) -> list[Outcome]:
        own = cast("Sequence[OpenSlot]", slots)  # a FailedSlot has what is read of one that failed
        late = self._deferrals.prepare(own)
        outcomes = self._sample_but(late, logits, rows, own)
        self._deferrals.finish(own)
        return outcomes

    def score(
        self, logits: torch.Tensor, token_ids: Sequence[int], num_alternatives: int
    ) -> list[Logprobs] | RowFailure:
        if not len(token_ids):
            return []
        if not 0 <= min(token_ids) <= max(token_ids) < self._vocab_size:
            return RowFailure("invalid_token", "a token to score is not in the vocabulary")
        logits = self._checked(logits, range(len(token_ids)))
        if logits.is_cuda and logits.data_ptr() % 16:
            logits = logits.clone()  # Triton would compile anew for rows that start off a boundary
        params = SamplingParams(max_tokens=0, seed=0, temperature=0, logprobs=num_alternatives)
        slot = OpenSlot(self._table, params, 0, (), vocab_size=self._vocab_size, eos_token_ids=())
        draws = [(row, slot.index, 0, NONE, NONE, token) for row, token in enumerate(token_ids)]
        step = Step(np.array(draws, np.int32), self._no_masks)
        step.num_alternatives = slot.num_alternatives
        try:
            results = self._run(logits, step)
        finally:
            slot.close()
        if results[:, layout.TOKEN].min() < 0:
            return _FAULTS[layout.INVALID_LOGITS]
        return [_logprobs(result, slot.num_alternatives) for result in results]

    def _sample_but(
        self,
        late: set[OpenSlot],
        logits: torch.Tensor,
        rows: Sequence[int],
        slots: Sequence[OpenSlot],
    ) -> list[Outcome]:
        """Draws for the slots that are not late, and have not failed."""
        masks = [
            slot.mask() if not slot.failure and slot.is_masked and slot not in late else None
            for slot in slots
        ]
        live = [index for index, slot in enumerate(slots) if not (slot.failure or slot in late)]
        if len(live) == len(slots):
            return self._sample(logits, rows, slots, masks) if live else []
        pairs = zip(rows, slots, strict=True)
        deferred = {
            slot: _defer(slot, copy_rows(logits, [row])[0]) for row, slot in pairs if slot in late
        }
        picked = [rows[i] for i in live], [slots[i] for i in live], [masks[i] for i in live]
        outcomes = iter(self._sample(logits, *picked) if live else ())
        return [slot.failure or deferred.get(slot) or next(outcomes) for slot in slots]

    def _sample(
        self,
        logits: torch.Tensor,
        rows: Sequence[int],
        slots: Sequence[OpenSlot],
        masks: Sequence[Words | None],
    ) -> list[Outcome]:
        logits = self._checked(logits, rows)
        step = self._plan(rows, slots, masks)
        if step.has_edits and len(set(rows)) < len(rows):
            return self._sample(logits[list(rows)], range(len(rows)), slots, masks)
        undrawn: dict[int, Outcome] = {}
        users = {row: slot for row, slot in zip(rows, slots, strict=True) if slot.history}
        if users:
            step.after_edits = self._plugin_stage(logits, users, undrawn)
        results = self._run(logits, step)
        outcomes: list[Outcome] = []
        for index, token in enumerate(results[:, layout.TOKEN].tolist()):
            count = slots[index].num_alternatives
            if rows[index] in undrawn:
                outcomes.append(undrawn[rows[index]])
            elif token < 0:
                outcomes.append(_FAULTS[token])
            elif count == NONE:
                outcomes.append(Draw(token, None))
            else:
                outcomes.append(Draw(token, _logprobs(results[index], count)))
        return outcomes

    def _plugin_stage(
        self, logits: torch.Tensor, users: dict[int, OpenSlot], undrawn: dict[int, Outcome]
    ) -> Callable[[], None]:
        """What runs between the edits and the draw. It notes the rows that fail or are deferred."""
        unedited = {
            row: copy_rows(logits, [row])
            for row, slot in users.items()
            if slot.allowance and (slot.is_masked or slot.entries)
        }

        def run() -> None:
            for row, failure in self._deferrals.process(logits, users).items():
                copy = unedited[row] if row in unedited else copy_rows(logits, [row])
                undrawn[row] = failure or _defer(users[row], copy[0])

        return run

    def _plan(
        self, rows: Sequence[int], slots: Sequence[OpenSlot], masks: Sequence[Words | None]
    ) -> Step:
        words: list[int] = []
        used_masks: list[Words] = []
        has_edits, num_raw_copies, num_alternatives = False, 0, 0
        for row, slot, mask in zip(rows, slots, masks, strict=True):
            mask_index = raw_copy = NONE
            if mask is not None:
                mask_index = len(used_masks)
                used_masks.append(mask)
            if mask is not None or slot.history or slot.entries:
                has_edits = True
                if slot.wants_raw_logprobs:
                    raw_copy, num_raw_copies = num_raw_copies, num_raw_copies + 1
            if slot.num_alternatives > num_alternatives:
                num_alternatives = slot.num_alternatives
            words += row, slot.index, slot.position, mask_index, raw_copy, NONE
        draws = np.array(words, np.int32).reshape(-1, layout.DRAW_WORDS)
        stacked = np.array(used_masks) if used_masks else self._no_masks
        return Step(draws, stacked, has_edits, num_raw_copies, num_alternatives)

    def _run(self, logits: torch.Tensor, step: Step) -> Words:
        results = self._kernels.sample(logits, self._table, step)
        self._table.changes.clear()
        return results

    def _checked(self, logits: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        """The logits as the kernels take them. These check no bounds themselves."""
        num_rows, width = logits.shape
        if width != self._vocab_size or not 0 <= min(rows) <= max(rows) < num_rows:
            raise ValueError(
                f"logits of shape {(num_rows, width)} do not hold rows {min(rows)} to {max(rows)} "
                f"of a vocabulary of {self._vocab_size}"
            )
        if logits.dtype is torch.float32 and logits.is_contiguous():
            return logits
        return logits.float().contiguous()


def _defer(slot: OpenSlot, row: torch.Tensor) -> Outcome:
    """NaN is told at once, since the blocks behind a deferred draw go to the prefix cache."""
    assert slot.call is not None
    return _FAULTS[layout.INVALID_LOGITS] if row[0].isnan() else Deferred(row, slot.call)


def _logprobs(result: Words, num_alternatives: int) -> Logprobs:
    first, stop = layout.FIRST_ALTERNATIVE, layout.FIRST_ALTERNATIVE + 2 * num_alternatives
    words, reals = result.tolist(), result.view(np.float32).tolist()
    return Logprobs(
        reals[layout.LOGPROB], words[layout.RANK], words[first:stop:2], reals[first + 1 : stop : 2]
    )
