"""The LSTM of TFLite and NNAPI, whose omitted operands choose the flavour, and its float arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile.recurrent import (
    Activation,
    Rnn,
    TimeOrder,
    Weights,
    real_matrix,
    require_auxiliary,
    require_rank,
    unchanged,
)
from opkiln.frontends.mobile.tensors import Tensor
from opkiln.graph import Dim, Value
from opkiln.ops.checks import require_shape

GATES = ("input", "forget", "cell", "output")
PEEPHOLES = ("input", "forget", "output")
WEIGHT_COUNT = 17
"""Input and recurrent weights, peepholes, biases, and the projection with its bias: both formats' order."""

Gates = dict[str, Tensor]


def by_gate(operands: Sequence[Tensor | None], names: Sequence[str] = GATES) -> Gates:
    return {name: operand for name, operand in zip(names, operands, strict=False) if operand}


@dataclass(frozen=True)
class Lstm:
    """Without an input gate, one minus the forget gate serves as it. A clip of 0 means none."""

    weights: Sequence[Tensor | None]
    """`WEIGHT_COUNT` of them."""
    output_state: Tensor
    cell_state: Tensor
    activation: Activation
    cell_clip: float
    projection_clip: float
    norm_weights: Gates = field(default_factory=dict)
    auxiliary_weights: Gates = field(default_factory=dict)
    rounding: Activation = unchanged

    @property
    def input_weights(self) -> Gates:
        return by_gate(self.weights[:4])

    @property
    def recurrent_weights(self) -> Gates:
        return by_gate(self.weights[4:8])

    @property
    def gates(self) -> Sequence[str]:
        return GATES if self.weights[0] else GATES[1:]

    @property
    def peepholes(self) -> Gates:
        given = by_gate(self.weights[8:11], PEEPHOLES)
        return {gate: given[gate] for gate in self.gates if gate in given}

    @property
    def biases(self) -> Gates:
        return by_gate(self.weights[11:15])

    @property
    def projection(self) -> Tensor | None:
        return self.weights[15]

    @property
    def projection_bias(self) -> Tensor | None:
        return self.weights[16]

    @property
    def reads_auxiliary(self) -> bool:
        return bool(self.auxiliary_weights)

    def check(self, x: Tensor, time_order: TimeOrder) -> None:
        require_rank(self.output_state, 2, "the output state")
        require_rank(self.cell_state, 2, "the cell state")
        cells, outputs = self.cell_state.shape[1], self.output_state.shape[1]
        self._require_each(self.input_weights, self.gates, (cells, x.shape[-1]), "input weights")
        self._require_each(self.recurrent_weights, self.gates, (cells, outputs), "recurrent weights")
        self._require_each(self.biases, self.gates, (cells,), "bias")
        if self.peepholes:
            watching = [gate for gate in self.gates if gate in PEEPHOLES]
            self._require_each(self.peepholes, watching, (cells,), "peephole weights")
        if self.norm_weights:
            self._require_each(self.norm_weights, self.gates, (cells,), "layer normalisation weights")
        if self.projection:
            require_shape(self.projection.stored, (outputs, cells), "the projection weights")
        elif self.projection_bias:
            raise ModelError("a projection bias needs projection weights")
        if self.projection_bias:
            require_shape(self.projection_bias.stored, (outputs,), "the projection bias")
        batch = time_order.batch_of(x)
        require_shape(
            self.output_state.stored, (batch, outputs if self.projection else cells), "the output state"
        )
        require_shape(self.cell_state.stored, (batch, cells), "the cell state")
        if not (self.cell_clip >= 0 and self.projection_clip >= 0):
            raise ModelError(f"clips cannot be negative: {self.cell_clip} and {self.projection_clip}")

    def run(self, x: Tensor, time_order: TimeOrder, auxiliary: Tensor | None = None) -> list[Tensor]:
        """The output, the final output state and the final cell state."""
        self.check(x, time_order)
        projected = ops.matmul(self.rounding(x.real), real_matrix(*self.input_weights.values()))
        if self.auxiliary_weights:
            cells = self.cell_state.shape[1]
            first = next(iter(self.auxiliary_weights.values()))
            auxiliary = require_auxiliary(x, auxiliary, first, cells, "the auxiliary weights")
            self._require_each(self.auxiliary_weights, self.gates, first.shape, "auxiliary weights")
            projected += ops.matmul(
                self.rounding(auxiliary.real), real_matrix(*self.auxiliary_weights.values())
            )
        if not self.norm_weights:
            projected += ops.concat([bias.real for bias in self.biases.values()], 0)
        weights = {name: operand.real for name, operand in self.vectors().items()}
        weights |= self.matrices(real_matrix)
        results = time_order.scan(
            self._step, projected, [self.output_state.real, self.cell_state.real], weights
        )
        return [x.encoding.encode(result) for result in results]

    def vectors(self) -> dict[str, Tensor]:
        """The vectors that a step reads, by name."""
        named = {}
        for kind, gates in {
            "peephole": self.peepholes,
            "norm": self.norm_weights,
            "bias": self.biases,
        }.items():
            for gate, operand in gates.items():
                named[f"{gate} {kind}"] = operand
        if self.projection_bias:
            named["projection bias"] = self.projection_bias
        return named

    def matrices(self, join: Callable[..., Value]) -> dict[str, Value]:
        """The matrices that a step multiplies by. `join` makes one matrix of the weights of several gates."""
        named = {"recurrent": join(*self.recurrent_weights.values())}
        if self.projection:
            named["projection"] = join(self.projection)
        return named

    def split(self, sums: Value) -> dict[str, Value]:
        return dict(zip(self.gates, ops.split(sums, 1, len(self.gates)), strict=True))

    def _step(self, given: Value, states: list[Value], weights: Weights) -> list[Value]:
        output, cell = states
        sums = self.split(given + ops.matmul(self.rounding(output), weights["recurrent"]))

        def gate_sum(gate: str, cell_state: Value) -> Value:
            result = sums[gate]
            if gate in self.peepholes:
                result += weights[f"{gate} peephole"] * cell_state
            if self.norm_weights:
                result = ops.normalize(result, 1e-8) * weights[f"{gate} norm"] + weights[f"{gate} bias"]
            return result

        forget_gate = ops.sigmoid(gate_sum("forget", cell))
        input_gate = ops.sigmoid(gate_sum("input", cell)) if "input" in sums else 1 - forget_gate
        cell = clip(forget_gate * cell + input_gate * self.activation(gate_sum("cell", cell)), self.cell_clip)
        output = ops.sigmoid(gate_sum("output", cell)) * self.activation(cell)
        if self.projection:
            output = ops.matmul(self.rounding(output), weights["projection"])
            if self.projection_bias:
                output += weights["projection bias"]
            output = clip(output, self.projection_clip)
        return [output, cell]

    @staticmethod
    def _require_each(given: Gates, gates: Sequence[str], shape: tuple[Dim, ...], what: str) -> None:
        for gate in gates:
            if gate not in given:
                raise ModelError(f"the {gate} gate lacks its {what}")
            require_shape(given[gate].stored, shape, f"the {gate} gate's {what}")
        if len(given) > len(gates):
            raise ModelError(f"the input gate has {what} but no input weights; it needs all or none")


def clip(x: Value, limit: float) -> Value:
    return ops.clip(x, -limit, limit) if limit else x


def both_directions(
    forward: Lstm | Rnn,
    backward: Lstm | Rnn,
    x: Tensor,
    auxiliary: Tensor | None,
    time_major: bool,
    merge: bool,
) -> tuple[list[Tensor], list[Tensor]]:
    """The two outputs, or one if merged, and the final states of both layers.

    An auxiliary input without weights replaces the backward layer's input.
    """
    require_rank(x, 3, "the input")
    if forward.reads_auxiliary != backward.reads_auxiliary:
        raise ModelError("auxiliary weights must be given for both directions or for neither")
    other = x
    if auxiliary and not backward.reads_auxiliary:
        require_shape(auxiliary.stored, (*x.shape[:2], *auxiliary.shape[-1:]), "the auxiliary input")
        other = auxiliary
    forward_output, *forward_states = forward.run(x, TimeOrder(time_major), auxiliary)
    backward_output, *backward_states = backward.run(other, TimeOrder(time_major, backward=True), auxiliary)
    outputs = [forward_output, backward_output]
    if merge:
        outputs = [forward_output.with_stored(ops.concat([forward_output.stored, backward_output.stored], 2))]
    return outputs, forward_states + backward_states
