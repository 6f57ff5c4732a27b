"""RNN, GRU and LSTM: one loop over time for each direction, with the input's product taken before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.recurrent_activations import Activation, read_activations
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import Dim, Shape, Value, dtypes
from opkiln.ops.checks import require_equal, require_float, require_shape

Step = Callable[[Value, list[Value], list[Value], list[Activation]], list[Value]]
"""(this step's projected input, states, weights, activations) -> the next states, the hidden one first."""

_RUNS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_RUNS_BACKWARD["foward"] = [False]  # as the first version of GRU spells its default


@dataclass(frozen=True, kw_only=True)
class RecurrentLayer:
    """The attributes that all recurrent operators have."""

    hidden_size: int | None = None
    direction: str = "forward"
    layout: int = 0
    clip: float | None = None
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    output_sequence: int = 0
    """Before opset 7, whether the node may leave Y out. Its list of outputs says that too."""

    def __post_init__(self) -> None:
        if self.direction not in _RUNS_BACKWARD:
            raise ModelError(f"unknown direction {self.direction!r}")
        if self.layout not in (0, 1):
            raise ModelError(f"layout must be 0 or 1, not {self.layout}")

    @property
    def directions(self) -> range:
        return range(len(_RUNS_BACKWARD[self.direction]))

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else ops.clip(x, -self.clip, self.clip)

    def swap_batch(self, x: Value) -> Value:
        """Between this layer's layout and the one with the batch on axis 1, for inputs and states."""
        return ops.move_axis(x, 0, 1) if self.layout else x

    def checked_hidden_size(self, x: Value, w: Value, r: Value, gates: int) -> Dim:
        """The hidden size, once the input and the weights are known to fit."""
        require_float(x, "a recurrent layer")
        if (x.rank, r.rank) != (3, 3):
            raise ModelError(f"X and R must have rank 3, not {x.rank} and {r.rank}")
        hidden = r.shape[2]
        if self.hidden_size is not None:
            require_equal(hidden, self.hidden_size, "hidden_size")
        require_shape(w, (len(self.directions), gates * hidden, x.shape[2]), "W")
        require_shape(r, (len(self.directions), gates * hidden, hidden), "R")
        return hidden

    def rows(self, table: Value | None, width: Dim, x: Value, name: str) -> list[Value]:
        """Each direction's row of biases or peepholes; zeros where the model gives none."""
        shape = (len(self.directions), width)
        table = ops.full(shape, 0, x.dtype) if table is None else table
        require_shape(table, shape, name)
        return [ops.widen(ops.take(table, side)) for side in self.directions]

    def run(
        self,
        step: Step,
        default_activations: Sequence[str],
        x: Value,
        hidden: Dim,
        projected: Sequence[Value],
        weights: Sequence[list[Value]],
        initial: Sequence[Value | None],
        lengths: Value | None,
    ) -> list[Value]:
        """Y and the final states. `projected` and `weights` have an entry for each direction."""
        steps, batch, _ = self.swap_batch(x).shape
        states = [self._initial(state, (len(self.directions), batch, hidden), x) for state in initial]
        if lengths is not None:
            require_shape(lengths, (batch,), "sequence_lens")
            lengths = ops.reshape(ops.cast(lengths, dtypes.int64), (batch, 1))
            fits = (lengths >= 0) & (lengths <= steps)
            lengths = ops.require(lengths, fits, "the sequence length {} does not fit the input")
        count = len(default_activations)
        names = self.activations or list(default_activations) * len(self.directions)
        if len(names) not in (count * len(self.directions), 2 * count):
            raise ModelError(f"expected {count} activations for each direction, not {len(names)} in all")
        activations = read_activations(names, self.activation_alpha, self.activation_beta)
        sides = []
        for side, backward in enumerate(_RUNS_BACKWARD[self.direction]):
            sequence = self.swap_batch(projected[side])
            start = [ops.take(state, side) for state in states]
            functions = activations[side * count : (side + 1) * count]
            sides.append(_scan(step, sequence, start, weights[side], functions, lengths, backward))
        outputs, *finals = zip(*sides, strict=True)
        y = ops.move_axis(ops.stack(outputs, 1), 2, 0 if self.layout else 2)
        final_states = [ops.stack(final, self.layout) for final in finals]
        return [ops.cast(result, x.dtype) for result in (y, *final_states)]

    def _initial(self, state: Value | None, shape: Shape, x: Value) -> Value:
        state = ops.full(shape, 0, x.dtype) if state is None else self.swap_batch(state)
        require_shape(state, shape, "an initial state")
        return ops.widen(ops.relabel(state, shape))


def _scan(
    step: Step,
    projected: Value,
    initial: list[Value],
    weights: list[Value],
    activations: list[Activation],
    lengths: Value | None,
    backward: bool,
) -> list[Value]:
    """One direction: the hidden state at every time, and the final states."""
    steps = projected.shape[0]

    def body(number: Value, states: list[Value], given: list[Value]) -> tuple[None, list[Value], list[Value]]:
        time = (steps - 1) - number if backward else number
        updated = step(ops.take(given[0], time), states, given[1 : 1 + len(weights)], activations)
        if lengths is None:
            return None, updated, updated[:1]
        # Padding leaves the states alone, so going backwards starts at each sequence's own end.
        inside = time < given[-1]
        kept = [ops.where(inside, new, old) for new, old in zip(updated, states, strict=True)]
        return None, kept, [ops.where(inside, updated[0], 0)]

    captured = [projected, *weights]
    if lengths is not None:
        captured.append(lengths)
    finals, (outputs,) = ops.loop(body, initial, captured, trips=steps)
    if lengths is not None:
        finals = [ops.where(lengths > 0, state, 0) for state in finals]
    return [ops.flip(outputs, 0) if backward else outputs, *finals]


def _matrix(weights: Value, side: int) -> Value:
    """One direction's weights, as the right operand of a product."""
    return ops.transpose(ops.widen(ops.take(weights, side)), (1, 0))


def _both_biases(row: Value) -> Value:
    of_input, of_state = ops.split(row, 0, 2)
    return of_input + of_state


@operator("RNN", rest=[RecurrentLayer])
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    layer = RecurrentLayer(**attributes)
    hidden = layer.checked_hidden_size(x, w, r, gates=1)

    def step(given: Value, states: list[Value], weights: list[Value], acts: list[Activation]) -> list[Value]:
        return [acts[0](layer.clipped(given + ops.matmul(states[0], weights[0])))]

    projected = [
        ops.matmul(ops.widen(x), _matrix(w, side)) + _both_biases(row)
        for side, row in enumerate(layer.rows(bias, 2 * hidden, x, "B"))
    ]
    recurrent = [[_matrix(r, side)] for side in layer.directions]
    return layer.run(step, ["Tanh"], x, hidden, projected, recurrent, [initial_h], lengths)


@operator("GRU", rest=[RecurrentLayer])
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    layer = RecurrentLayer(**attributes)
    hidden = layer.checked_hidden_size(x, w, r, gates=3)
    parts = [2 * hidden, hidden]  # the two gates, and the candidate state

    def step(given: Value, states: list[Value], weights: list[Value], acts: list[Activation]) -> list[Value]:
        (h,) = states
        gate, candidate_activation = acts
        r_gates, r_candidate, bias_gates, bias_candidate = weights
        x_gates, x_candidate = ops.split(given, 1, parts)
        update, reset = ops.split(gate(layer.clipped(ops.matmul(h, r_gates) + bias_gates + x_gates)), 1, 2)
        if linear_before_reset:
            recalled = reset * (ops.matmul(h, r_candidate) + bias_candidate)
        else:
            recalled = ops.matmul(reset * h, r_candidate) + bias_candidate
        return [(1 - update) * candidate_activation(layer.clipped(x_candidate + recalled)) + update * h]

    projected, recurrent = [], []
    for side, row in enumerate(layer.rows(bias, 6 * hidden, x, "B")):
        of_input, of_state = ops.split(row, 0, 2)
        projected.append(ops.matmul(ops.widen(x), _matrix(w, side)) + of_input)
        recurrent.append([*ops.split(_matrix(r, side), 1, parts), *ops.split(of_state, 0, parts)])
    return layer.run(step, ["Sigmoid", "Tanh"], x, hidden, projected, recurrent, [initial_h], lengths)


@operator("LSTM", rest=[RecurrentLayer])
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    layer = RecurrentLayer(**attributes)
    hidden = layer.checked_hidden_size(x, w, r, gates=4)
    matrices = [([_matrix(w, side)], [_matrix(r, side)]) for side in layer.directions]
    initial = [initial_h, initial_c]
    return run_lstm(layer, ops.matmul, x, hidden, matrices, bias, lengths, initial, peepholes, input_forget)


def run_lstm(
    layer: RecurrentLayer,
    multiply: Callable[..., Value],
    x: Value,
    hidden: Dim,
    matrices: Sequence[tuple[list[Value], list[Value]]],
    bias: Value | None,
    lengths: Value | None,
    initial: Sequence[Value | None],
    peepholes: Value | None,
    input_forget: int,
) -> list[Value]:
    """`matrices` holds each direction's W and R, as the further arguments of `multiply(rows, ...)`."""

    def step(given: Value, states: list[Value], weights: list[Value], acts: list[Activation]) -> list[Value]:
        h, cell = states
        gate_activation, candidate_activation, output_activation = acts
        peephole, *matrix = weights
        sums = ops.split(multiply(h, *matrix) + given, 1, 4)

        def gate(index: int, cell_state: Value) -> Value:
            """Gates and peepholes both lie in the order input, output, forget."""
            total = sums[index]
            if peepholes is not None:
                total += ops.split(peephole, 0, 3)[index] * cell_state
            return gate_activation(layer.clipped(total))

        input_gate = gate(0, cell)
        forget_gate = 1 - input_gate if input_forget else gate(2, cell)
        cell = forget_gate * cell + input_gate * candidate_activation(layer.clipped(sums[3]))
        output_gate = gate(1, cell)
        return [output_gate * output_activation(cell), cell]

    biases = layer.rows(bias, 8 * hidden, x, "B")
    peephole_rows = layer.rows(peepholes, 3 * hidden, x, "P")
    projected = [
        multiply(ops.widen(x), *w) + _both_biases(row) for (w, _), row in zip(matrices, biases, strict=True)
    ]
    recurrent = [[row, *r] for (_, r), row in zip(matrices, peephole_rows, strict=True)]
    return layer.run(step, ["Sigmoid", "Tanh", "Tanh"], x, hidden, projected, recurrent, initial, lengths)
