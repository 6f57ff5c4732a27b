"""LSTMs in fixed point: 8-bit inputs and weights, 16-bit gates and cell state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError, UnsupportedError
from opkiln.frontends.mobile import fixed_point
from opkiln.frontends.mobile.fixed_point import as_int64, ratio, rescale, saturate, shift_down
from opkiln.frontends.mobile.lstm import GATES, Gates, Lstm, clip
from opkiln.frontends.mobile.recurrent import TimeOrder, Weights, integer_matrix
from opkiln.frontends.mobile.tensors import Encoding, Tensor
from opkiln.graph import Value, current, dtypes

GATE_SCALE = 2.0**-12
"""Sigmoid and tanh read Q3."""
BASIC_CELL_SCALE = 2.0**-11
BASIC_GATES = ("input", "cell", "forget", "output")


@dataclass(frozen=True)
class IntegerLstm:
    """Always uses tanh. Without a projection, the hidden state's codes are the output's."""

    layer: Lstm
    sum_scales: Sequence[float]
    """Of each of the four gates' sums before layer normalisation. Unused without it."""
    hidden: Encoding
    """Of the output before its projection."""

    def run(self, x: Tensor, time_order: TimeOrder) -> list[Tensor]:
        """The output, the final output state and the final cell state."""
        layer = self.layer
        layer.check(x, time_order)
        scales = [self.hidden.scale, *map(self._sum_scale, layer.gates)]
        if not all(scale > 0 for scale in scales):
            raise ModelError(f"the scales of the hidden state and the gates must be positive, not {scales}")
        sums = ops.matmul(x.centered, integer_matrix(*layer.input_weights.values()))
        if not layer.norm_weights:
            sums += ops.concat([bias.stored for bias in layer.biases.values()], 0)
        projected = saturate(rescale(as_int64(sums), self._factors(layer.input_weights, x.encoding)))
        weights = {name: as_int64(operand.stored) for name, operand in layer.vectors().items()}
        weights |= layer.matrices(integer_matrix)
        states = [layer.output_state, layer.cell_state]
        output, output_state, cell_state = time_order.scan(
            self._step, ops.cast(projected, dtypes.int16), [state.stored for state in states], weights
        )
        return [
            layer.output_state.with_stored(output),
            layer.output_state.with_stored(output_state),
            layer.cell_state.with_stored(cell_state),
        ]

    @property
    def _cell_bits(self) -> int:
        """The cell state's integer bits."""
        scale = self.layer.cell_state.encoding.scale
        exponent = round(math.log2(scale))
        if abs(math.log2(scale) - exponent) > 1e-3 or not -15 <= exponent <= -9:
            raise ModelError(f"the cell state's scale must be a power of two from 2^-15 to 2^-9, not {scale}")
        return 15 + exponent

    def _sum_scale(self, gate: str) -> float:
        return self.sum_scales[GATES.index(gate)] if self.layer.norm_weights else GATE_SCALE

    def _factors(self, matrices: Gates, rows: Encoding) -> list[float]:
        return [
            ratio(scale, rows.scale, self._sum_scale(gate))
            for gate, matrix in matrices.items()
            for scale in _row_scales(matrix)
        ]

    def _step(self, given: Value, states: list[Value], weights: Weights) -> list[Value]:
        layer, cell_bits = self.layer, self._cell_bits
        output, cell = layer.output_state.with_stored(states[0]), as_int64(states[1])
        recalled = as_int64(ops.matmul(output.centered, weights["recurrent"]))
        recalled = rescale(recalled, self._factors(layer.recurrent_weights, output.encoding))
        sums = layer.split(saturate(as_int64(given) + recalled))

        def gate_sum(gate: str, cell_state: Value) -> Value:
            result = sums[gate]
            if peephole := layer.peepholes.get(gate):
                factor = ratio(2.0 ** (cell_bits - 15), peephole.encoding.scale, self._sum_scale(gate))
                result = saturate(result + rescale(cell_state * weights[f"{gate} peephole"], [factor]))
            if norm := layer.norm_weights.get(gate):
                result = _normalize(
                    result, weights[f"{gate} norm"], weights[f"{gate} bias"], norm.encoding.scale
                )
            return result

        forget_gate = fixed_point.sigmoid(gate_sum("forget", cell))
        if "input" in sums:
            input_gate = fixed_point.sigmoid(gate_sum("input", cell))
        else:
            input_gate = fixed_point.ONE - forget_gate
        update = shift_down(input_gate * fixed_point.tanh(gate_sum("cell", cell)), 15 + cell_bits)
        cell = saturate(shift_down(forget_gate * cell, 15) + update)
        cell = clip(cell, _in_steps(layer.cell_clip, layer.cell_state.encoding))
        hidden = fixed_point.sigmoid(gate_sum("output", cell)) * fixed_point.tanh(cell, cell_bits)
        hidden = rescale(hidden, [ratio(2.0**-15, 2.0**-15, self.hidden.scale)]) + self.hidden.zero_point
        hidden = ops.cast(saturate(hidden, dtypes.int8), dtypes.int8)
        return [self._project(hidden, weights), ops.cast(cell, dtypes.int16)]

    def _project(self, hidden: Value, weights: Weights) -> Value:
        layer, result = self.layer, self.layer.output_state.encoding
        if not layer.projection:
            return hidden
        sums = as_int64(ops.matmul(Tensor(hidden, self.hidden).centered, weights["projection"]))
        if layer.projection_bias:
            sums += weights["projection bias"]
        factors = [ratio(scale, self.hidden.scale, result.scale) for scale in _row_scales(layer.projection)]
        stored = saturate(rescale(sums, factors) + result.zero_point, dtypes.int8)
        return ops.cast(clip(stored, _in_steps(layer.projection_clip, result)), dtypes.int8)


def _row_scales(weights: Tensor) -> list[float]:
    return np.broadcast_to(weights.encoding.scales, current().guards.fix(weights.shape[0])).tolist()


def _in_steps(limit: float, encoding: Encoding) -> int:
    return int(min(ratio(limit, 1, encoding.scale), np.iinfo(encoding.dtype).max))


def _normalize(x: Value, weights: Value, bias: Value, scale: float) -> Value:
    """Layer normalisation to Q3, with ten more bits inside. `scale` is that of the weights."""
    count = max(current().guards.fix(x.shape[1]), 1)
    if count > 1 << 20:
        raise UnsupportedError(f"integer layer normalisation cannot span {count} cells")
    mean = ops.reduce("add", x, [1], keepdims=True) * 1024 / count
    variance = (ops.reduce("add", x * x, [1], keepdims=True) * (2**20 // count) - mean * mean) / 2**20
    variance = ops.where(variance < 1, ops.constant(max(1, int(10000 * scale)), dtypes.int64), variance)
    normal = fixed_point.divide_by_root(x * 1024 - mean, variance)
    return saturate(rescale(shift_down(normal * weights + bias, 10), [scale / GATE_SCALE]))


def basic_cell(sums: Value, sum_scale: float, cell: Value) -> tuple[Value, Value]:
    """The older cell with fixed formats: a uint8 output at scale 1/128 about 128, and a Q4 cell state.

    `sums` holds the `BASIC_GATES` side by side.
    """
    sums = saturate(rescale(as_int64(sums), [sum_scale / GATE_SCALE]))
    input_sum, candidate, forget_sum, output_sum = ops.split(sums, 1, 4)
    update = fixed_point.multiply(fixed_point.sigmoid(input_sum), fixed_point.tanh(candidate), 16)
    kept = fixed_point.multiply(fixed_point.sigmoid(forget_sum), as_int64(cell), 16)
    cell = saturate(shift_down(update, 4) + kept)
    output = fixed_point.multiply(fixed_point.sigmoid(output_sum), fixed_point.tanh(saturate(cell * 2)), 16)
    output = saturate(shift_down(output, 8) + 128, dtypes.uint8)
    return ops.cast(output, dtypes.uint8), ops.cast(cell, dtypes.int16)
