"""RNN, GRU and LSTM, one sequence and one step at a time."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample, stored

STEPS, FEATURES, HIDDEN = 4, 2, 3
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DIRECTIONS = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}


def forms() -> Iterator[Form]:
    for operator, direction in product(GATES, DIRECTIONS):
        yield _form(operator, "whole", direction, [4, 4])
        yield _form(operator, "ragged", direction, [2, 4, 1])
        yield _form(operator, "batch_first", direction, [4, 4], layout=1)
    for operator in GATES:
        yield _form(operator, "no_batch", "forward", [])
        yield _form(operator, "clipped", "forward", [4], clip=0.5)
    yield _form("GRU", "linear_before_reset", "bidirectional", [3, 4], linear_before_reset=1)


def _form(operator: str, name: str, direction: str, lengths: list[int], **attributes: Any) -> Form:
    directions, batch, rows = len(DIRECTIONS[direction]), len(lengths), GATES[operator] * HIDDEN
    x = sample([STEPS, batch, FEATURES], low=-1, high=1)
    shapes = [directions, rows, FEATURES], [directions, rows, HIDDEN], [directions, 2 * rows]
    w, r, bias = (sample(shape, low=-1, high=1) for shape in shapes)
    states = 2 if operator == "LSTM" else 1
    first = [sample([directions, batch, HIDDEN], low=-1, high=1, seed=seed) for seed in range(states)]
    last = np.array(first)
    y = np.zeros([STEPS, directions, batch, HIDDEN], np.float32)
    for (way, order), n in product(enumerate(DIRECTIONS[direction]), range(batch)):
        for t in range(lengths[n])[::order]:
            fed = w[way] @ x[t, n] + bias[way, :rows]
            last[:, way, n] = _step(operator, fed, r[way], bias[way, rows:], last[:, way, n], attributes)
            y[t, way, n] = last[0, way, n]
    if attributes.get("layout"):
        x, y, last = x.swapaxes(0, 1), y.transpose(2, 0, 1, 3), last.swapaxes(1, 2)
        first = [state.swapaxes(0, 1) for state in first]
    is_ragged = any(length != STEPS for length in lengths)
    ragged = np.array(lengths, np.int32) if is_ragged else None
    inputs = [x, stored(w), stored(r), stored(bias), ragged, *first]
    attributes |= {"hidden_size": HIDDEN, "direction": direction}
    return Form(operator, label(direction, name), inputs, (y, *last), attributes)


def _step(
    operator: str,
    fed: np.ndarray,
    r: np.ndarray,
    bias: np.ndarray,
    state: np.ndarray,
    attributes: dict[str, Any],
) -> list[np.ndarray]:
    """The next hidden state and, for an LSTM, the next cell."""
    limit = attributes.get("clip", np.inf)

    def tanh(x: np.ndarray) -> np.ndarray:
        return np.tanh(x.clip(-limit, limit))

    def sigmoid(x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x.clip(-limit, limit)))

    hidden = state[0]
    gates = (fed + r @ hidden + bias).reshape(-1, HIDDEN)
    if operator == "RNN":
        return [tanh(gates[0])]
    if operator == "LSTM":
        input_gate, output_gate, forget_gate = sigmoid(gates[:3])
        cell = forget_gate * state[1] + input_gate * tanh(gates[3])
        return [output_gate * np.tanh(cell), cell]
    update, reset = sigmoid(gates[:2])
    fed, r, bias = fed[-HIDDEN:], r[-HIDDEN:], bias[-HIDDEN:]
    if attributes.get("linear_before_reset"):
        recurrent = reset * (r @ hidden + bias)
    else:
        recurrent = r @ (reset * hidden) + bias
    return [(1 - update) * tanh(fed + recurrent) + update * hidden]
