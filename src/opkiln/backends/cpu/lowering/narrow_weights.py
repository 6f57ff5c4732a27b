"""Finds large float weights that the model stores narrow, and packs them without widening them."""

from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.backends.common.scheduling.dense import dense
from opkiln.backends.cpu.lowering.packed import PackedMatMul, in_chunks, pack
from opkiln.backends.cpu.microkernels.base import choose_microkernel
from opkiln.backends.cpu.microkernels.narrow import CodedMicrokernel, HalfMicrokernel
from opkiln.backends.cpu.target import Target
from opkiln.graph import Op, TensorType, Value, current, dims, dtypes
from opkiln.graph.evaluate import evaluate
from opkiln.passes.matching import spread_operands

_MIN_WEIGHTS = 1 << 17
"""Fewer stay in cache as float32, and are faster that way."""
_BLOCKS = 128, 64, 32, 16


@dataclass(frozen=True)
class PackCodes(Op):
    """Codes `[blocks, block, panels, width]`, with scales and zero points for each block, as panels."""

    microkernel: CodedMicrokernel

    def infer(self, codes: Value, scales: Value, zeros: Value) -> TensorType:
        blocks, block, panels, _ = codes.shape
        return TensorType(dtypes.uint8, (panels, blocks * block, self.microkernel.panel_step))

    def reference(self, codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> np.ndarray:
        micro, (blocks, block, panels, _) = self.microkernel, codes.shape
        lowest = np.int16(dtypes.finite_range(codes.dtype)[0])
        codes = (codes.astype(np.int16) - lowest).astype(np.uint8)
        if micro.bits == 4:
            pairs = codes.reshape(blocks, block, panels, -1, 2, micro.lanes)
            codes = pairs[..., 0, :] | pairs[..., 1, :] << 4
        parts = scales, zeros.astype(np.float32) - lowest, codes
        by_panel = [
            np.ascontiguousarray(np.moveaxis(part, 2, 0)).view(np.uint8).reshape(panels, blocks, -1)
            for part in parts
        ]
        return np.concatenate(by_panel, -1).reshape(panels, blocks * block, micro.panel_step)


def narrow_matmul(a: Value, b: Value, target: Target) -> Value | None:
    if not (
        b.is_constant
        and b.rank == 2
        and dims.example(b.size) >= _MIN_WEIGHTS
        and dtypes.arithmetic_type(b.dtype) == dtypes.float32
    ):
        return None
    plain = vars(choose_microkernel(target, dtypes.float32, 1 << 10))
    halves = [b] if b.dtype != dtypes.float32 else spread_operands(b, ops.Cast)
    if halves and (
        halves[0].dtype == dtypes.bfloat16 or (halves[0].dtype == dtypes.float16 and target.converts_float16)
    ):
        half = HalfMicrokernel(**plain, stored=halves[0].dtype)
        return current().apply(PackedMatMul(half, b.shape[1]), ops.widen(a), pack(halves[0], half, 0))

    operands = spread_operands(b, ops.Dequantize) if b.dtype == dtypes.float32 else None
    if not operands or not dtypes.is_integer(operands[0].dtype) or operands[0].dtype.itemsize > 1:
        return None
    width = plain["lanes"] * plain["vectors"]
    block = _block_size(operands[1:], [size for size in _BLOCKS if 8 * width % size == 0])
    if block is None:
        return None
    coded = CodedMicrokernel(**plain, bits=4 if _fits_four_bits(operands[0]) else 8, block=block)
    codes, *parameters = (in_chunks(x, 0, block) for x in operands)
    chunked = [in_chunks(x, -1, width) for x in (codes, *(ops.narrow(x, 1, 0, 1) for x in parameters))]
    return current().apply(
        PackedMatMul(coded, b.shape[1]), a, dense(current().apply(PackCodes(coded), *chunked))
    )


def _block_size(parameters: list[Value], sizes: list[int]) -> int | None:
    """The most consecutive rows that always share their scales and zero points."""
    changes = np.zeros(dims.example(parameters[0].shape[0]) + 1, bool)
    changes[-1] = True
    for array in map(evaluate, parameters):
        changes[1:-1] |= (array[1:] != array[:-1]).any(1)
    return next((size for size in sizes if not (np.flatnonzero(changes) % size).any()), None)


def _fits_four_bits(codes: Value) -> bool:
    low, high = dtypes.finite_range(codes.dtype)
    return high - low < 16 or (low == 0 and evaluate(codes).max() < 16)
