"""The Triton kernel set. It keeps the twins' weights and cache, so any twin can stand in."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.kernels.gpu import rowwise
from tokenmill_worker.kernels.gpu.attention import MOST_SHARED_BYTES, Attention
from tokenmill_worker.kernels.gpu.chaining import can_chain
from tokenmill_worker.kernels.gpu.inputs import SHORT, Inputs, lay_out, upload
from tokenmill_worker.kernels.gpu.rotary import Rotary
from tokenmill_worker.kernels.gpu.splits import Splits
from tokenmill_worker.kernels.interface import Geometry, Projection
from tokenmill_worker.kernels.reference import forward as reference
from tokenmill_worker.kernels.reference.forward import TorchDecoder, TorchKernels, TorchStep

_INTERPRETED_PROCESSORS = 6  # few enough to be quick, and enough that small batches are split


class TritonKernels(TorchKernels):
    """On a CPU it needs TRITON_INTERPRET=1."""

    def __init__(
        self,
        geometry: Geometry,
        device: torch.device,
        dtype: torch.dtype,
        twins: Collection[str] = (),
        is_chained: bool | None = None,
    ) -> None:
        """`twins` names the kernels to leave to torch, of attention, norm, rope and silu.

        By default, launches are chained if the card can do that.
        """
        super().__init__(geometry, device, dtype)
        self.twins = frozenset(twins)
        self.is_chained = can_chain(device) if is_chained is None else is_chained
        processors, shared_bytes = _measure_card(device)
        self.attention = Attention(
            geometry, self.block_size, processors, self.is_chained, shared_bytes
        )
        self.rotary = Rotary(geometry, self.is_chained)

    @property
    def can_be_captured(self) -> bool:
        """Two of the twins work from the batch on the host, and know nothing of padding."""
        return not self.twins & {"attention", "rope"}

    def bind(self, decoder: TorchDecoder) -> Callable[[Batch], Tensor]:
        def forward(batch: Batch) -> Tensor:
            inputs = Inputs(*upload(lay_out(batch, self.geometry, self.block_size), self.device))
            twin = None if self.can_be_captured else TorchStep(self, batch)
            return decoder(TritonStep(self, inputs, twin)).float()

        return forward

    def step(self, inputs: Inputs) -> "TritonStep":
        """A step that reads nothing on the host, for a graph to capture."""
        return TritonStep(self, inputs, None)


class TritonStep:
    def __init__(self, kernels: TritonKernels, inputs: Inputs, twin: TorchStep | None) -> None:
        self._kernels = kernels
        self._inputs = inputs
        self._twin = twin
        self._plans: dict[int | None, list[Splits | None]] = {}  # by window
        positions, is_short = inputs.positions, None
        if kernels.geometry.has_short_frequencies:
            positions, is_short = positions.fmod(SHORT), positions >= SHORT
        self._turns = [table.turns(positions, is_short) for table in kernels.rope_tables]

    def embed(self, table: Projection, scale: float = 1.0) -> Tensor:
        rows = table.weight.index_select(0, self._inputs.token_ids)
        return rows if scale == 1 else rows.mul_(scale)

    def norm(self, update: Tensor, weight: Tensor) -> Tensor:
        return self.add_norm(update, None, weight)[0]

    def add_norm(
        self, update: Tensor, residual: Tensor | None, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        epsilon = self._kernels.geometry.norm_epsilon
        if "norm" in self._kernels.twins:
            return reference.add_norm(update, residual, weight, epsilon)
        return rowwise.add_norm(update, residual, weight, epsilon, self._kernels.is_chained)

    def linear(self, rows: Tensor, matrix: Projection) -> Tensor:
        return linear(rows, matrix.weight, matrix.bias)

    def gated_linear(self, rows: Tensor, matrix: Projection) -> Tensor:
        gate_up, activation = self.linear(rows, matrix), self._kernels.geometry.activation
        if "silu" in self._kernels.twins:
            return reference.silu_multiply(gate_up, activation)
        return rowwise.silu_multiply(gate_up, self._kernels.is_chained, activation)

    def rotate_and_cache(
        self, qkv: Tensor, cache: Tensor, norms: tuple[Tensor, Tensor] | None, rope: int = 0
    ) -> Tensor:
        if self._twin and "rope" in self._kernels.twins:
            return self._twin.rotate_and_cache(qkv, cache, norms, rope)
        return self._kernels.rotary(qkv, cache, norms, self._inputs.slots, self._turns[rope])

    def attend(self, queries: Tensor, cache: Tensor, window: int | None) -> Tensor:
        if self._twin and "attention" in self._kernels.twins:
            return self._twin.attend(queries, cache, window)
        attention = self._kernels.attention
        if window not in self._plans:
            self._plans[window] = attention.plan(self._inputs, window)
        return attention(queries, cache, self._inputs, window, self._plans[window])

    def select(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._inputs.logit_rows)


def _measure_card(device: torch.device) -> tuple[int, int]:
    """Its processors, and the shared memory of each."""
    if device.type != "cuda":
        return _INTERPRETED_PROCESSORS, MOST_SHARED_BYTES
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, card.shared_memory_per_multiprocessor
