"""What all recurrent layers need, and the two simple ones: RNN and SVDF.

A layer takes one step, `[batch, features]`, or a sequence. It returns its output, then its final states.
With float inputs and 8-bit weights, its `rounding` quantizes the rows that enter each product.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.mobile import fixed_point
from opkiln.frontends.mobile.tensors import RELU1, RELU6, Encoding, Tensor
from opkiln.graph import Dim, Value, current, dims, dtypes
from opkiln.ops.checks import require_shape

Activation = Callable[[Value], Value]
Weights = Mapping[str, Value]
Step = Callable[[Value, list[Value], Weights], list[Value]]
"""(this step's projected input, states, weights) -> the next states, of which the first is the output."""


def unchanged(x: Value) -> Value:
    return x


ACTIVATIONS: dict[int, Activation] = {
    0: unchanged,
    1: ops.relu,
    2: lambda x: ops.clip(x, *RELU1),
    3: lambda x: ops.clip(x, *RELU6),
    4: ops.tanh,
    6: ops.sigmoid,
}
"""By the numbers that both formats give to fused activations."""


@dataclass(frozen=True)
class TimeOrder:
    """Which axis of a layer's input is time, and in which direction the layer goes along it."""

    time_major: bool = True
    backward: bool = False

    def batch_of(self, x: Tensor) -> Dim:
        return x.shape[1 if x.rank == 3 and self.time_major else 0]

    def scan(self, step: Step, projected: Value, initial: list[Value], weights: Weights) -> list[Value]:
        """The output at every time, and the final states."""
        if projected.rank == 2:
            states = step(projected, initial, weights)
            return [states[0], *states]
        axis = 0 if self.time_major else 1
        steps = projected.shape[axis]

        def body(
            number: Value, states: list[Value], given: list[Value]
        ) -> tuple[None, list[Value], list[Value]]:
            sequence, *weight_values = given
            time = (steps - 1) - number if self.backward else number
            states = step(
                ops.take(sequence, time, axis), states, dict(zip(weights, weight_values, strict=True))
            )
            return None, states, states[:1]

        finals, (outputs,) = ops.loop(body, initial, [projected, *weights.values()], trips=steps)
        return [ops.move_axis(ops.flip(outputs, 0) if self.backward else outputs, 0, axis), *finals]


def require_rank(x: Tensor, rank: int, what: str) -> None:
    if x.rank != rank:
        raise ModelError(f"{what} must have rank {rank}, not {x.rank}")


def real_matrix(*weights: Tensor) -> Value:
    """Weights of shape `[outputs, inputs]`, side by side as the right operand of one product."""
    return ops.transpose(ops.concat([each.real for each in weights], 0), (1, 0))


def integer_matrix(*weights: Tensor) -> Value:
    """The same for an integer product. The weights share a zero point."""
    joined = ops.transpose(ops.concat([each.stored for each in weights], 0), (1, 0))
    return ops.center(joined, weights[0].encoding.zero_point)


def require_auxiliary(x: Tensor, auxiliary: Tensor | None, weights: Tensor, units: Dim, what: str) -> Tensor:
    """The auxiliary input, once it is known to fit the input and these weights."""
    if auxiliary is None:
        raise ModelError(f"{what} need an auxiliary input")
    require_rank(auxiliary, x.rank, "the auxiliary input")
    require_shape(auxiliary.stored, (*x.shape[:-1], auxiliary.shape[-1]), "the auxiliary input")
    require_shape(weights.stored, (units, auxiliary.shape[-1]), what)
    return auxiliary


@dataclass(frozen=True)
class Rnn:
    """`state = activation(weights @ x + recurrent_weights @ state + bias)`."""

    weights: Tensor
    recurrent_weights: Tensor
    bias: Tensor
    state: Tensor
    activation: Activation
    auxiliary_weights: Tensor | None = None
    rounding: Activation = unchanged

    @property
    def reads_auxiliary(self) -> bool:
        return self.auxiliary_weights is not None

    def run(self, x: Tensor, time_order: TimeOrder, auxiliary: Tensor | None = None) -> list[Tensor]:
        require_rank(self.weights, 2, "the weights")
        units = self.weights.shape[0]
        require_shape(self.weights.stored, (units, x.shape[-1]), "the weights")
        require_shape(self.recurrent_weights.stored, (units, units), "the recurrent weights")
        require_shape(self.bias.stored, (units,), "the bias")
        require_shape(self.state.stored, (time_order.batch_of(x), units), "the hidden state")
        projected = ops.matmul(self.rounding(x.real), real_matrix(self.weights)) + self.bias.real
        if self.auxiliary_weights:
            auxiliary = require_auxiliary(
                x, auxiliary, self.auxiliary_weights, units, "the auxiliary weights"
            )
            projected += ops.matmul(self.rounding(auxiliary.real), real_matrix(self.auxiliary_weights))

        def step(given: Value, states: list[Value], weights: Weights) -> list[Value]:
            return [self.activation(given + ops.matmul(self.rounding(states[0]), weights["recurrent"]))]

        results = time_order.scan(
            step, projected, [self.state.real], {"recurrent": real_matrix(self.recurrent_weights)}
        )
        return [x.encoding.encode(result) for result in results]


@dataclass(frozen=True)
class Svdf:
    """Each filter weighs the recent values of one feature of the input. A unit sums `rank` filters."""

    feature_weights: Tensor
    time_weights: Tensor
    bias: Tensor | None
    rank: int
    activation: Activation
    rounding: Activation = unchanged

    def memory_of(self, x: Tensor, state: Tensor) -> Value:
        """The state as `[batch, filters, memory]`, once all operands are known to fit."""
        require_rank(x, 2, "the input")
        require_rank(self.time_weights, 2, "the time weights")
        filters, memory = self.time_weights.shape
        count = current().guards.fix(filters)
        if current().guards.less(memory, 1):
            raise ModelError("the time weights need at least one column")
        if self.rank < 1 or count % self.rank:
            raise ModelError(f"the rank must be positive and divide the {count} filters, but is {self.rank}")
        require_shape(self.feature_weights.stored, (filters, x.shape[1]), "the feature weights")
        require_shape(state.stored, (x.shape[0], filters * memory), "the state")
        if self.bias:
            require_shape(self.bias.stored, (count // self.rank,), "the bias")
        return ops.reshape(state.stored, (x.shape[0], filters, memory))

    def run(self, x: Tensor, past: Value, state: Encoding, result: Encoding) -> tuple[Tensor, Value]:
        """The output, and the memory: `past`, which is one slot short, and then this input's features."""
        if x.encoding.is_quantized:
            return self._run_in_integers(x, past, state, result)
        features = ops.matmul(self.rounding(x.real), real_matrix(self.feature_weights))
        memory = ops.concat([ops.widen(past), ops.unsqueeze(features, 2)], 2)
        sums = self._by_unit(memory * self.time_weights.real)
        sums = sums + self.bias.real if self.bias else sums
        return result.encode(self.activation(sums)), ops.cast(memory, past.dtype)

    def _run_in_integers(
        self, x: Tensor, past: Value, state: Encoding, result: Encoding
    ) -> tuple[Tensor, Value]:
        """TFLite's integer form, where the output's range stands in for the activation."""
        features = fixed_point.rescale(
            fixed_point.as_int64(ops.matmul(x.centered, integer_matrix(self.feature_weights))),
            [fixed_point.ratio(x.encoding.scale, self.feature_weights.encoding.scale, state.scale)],
        )
        features = ops.cast(fixed_point.saturate(features, past.dtype), past.dtype)
        memory = ops.concat([past, ops.unsqueeze(features, 2)], 2)
        sums = self._by_unit(
            ops.cast(memory, dtypes.int32) * ops.cast(self.time_weights.stored, dtypes.int32)
        )
        steps = fixed_point.rescale(
            fixed_point.as_int64(sums + self.bias.stored if self.bias else sums),
            [fixed_point.ratio(state.scale, self.time_weights.encoding.scale, result.scale)],
        )
        stored = fixed_point.saturate(steps + result.zero_point, result.dtype)
        return Tensor(ops.cast(stored, result.dtype), result), memory

    def _by_unit(self, terms: Value) -> Value:
        batch, filters, memory = terms.shape
        grouped = ops.reshape(terms, (batch, dims.floordiv(filters, self.rank), self.rank * memory))
        return ops.reduce("add", grouped, [2])
