"""LSTM, RNN and SVDF. No state survives a run: it enters as inputs and leaves as outputs.

Weights have no rank in the signatures, as one that is fed None may declare any. The layers check them.
"""

from collections.abc import Sequence

from opkiln import ops
from opkiln.frontends.mobile.integer_lstm import BASIC_CELL_SCALE, BASIC_GATES, IntegerLstm, basic_cell
from opkiln.frontends.mobile.lstm import GATES, PEEPHOLES, Gates, Lstm, both_directions, by_gate
from opkiln.frontends.mobile.recurrent import ACTIVATIONS, Activation, Rnn, Svdf, TimeOrder, integer_matrix
from opkiln.frontends.mobile.tensors import Encoding, Tensor
from opkiln.frontends.nnapi.operands import FLOAT, QUANT8_SYMM, QUANT16_SYMM
from opkiln.frontends.nnapi.registry import DeclaredOperands, NnapiCall, operation
from opkiln.graph import Value, dtypes

UNSIGNED = ("TENSOR_QUANT8_ASYMM",)
SIGNED = ("TENSOR_QUANT8_ASYMM_SIGNED",)


def _each_gate(parameter: str, optional: Sequence[str] = GATES, gates: Sequence[str] = GATES) -> str:
    """A signature's words for one operand of every gate, whose name takes the place of `{}`."""
    words = []
    for gate in gates:
        word = parameter.format(gate)
        words.append(f"{word}?" if gate in optional else word)
    return " ".join(words)


def _lstm_weights(side: str = "", matrix: str = "T", peephole: str = "T", bias: str = "T") -> str:
    groups = [
        _each_gate(f"{side}input_to_{{}}_weights:{matrix}", ["input"]),
        _each_gate(f"{side}recurrent_to_{{}}_weights:{matrix}", ["input"]),
        _each_gate(f"{side}cell_to_{{}}_weights:{peephole}", gates=PEEPHOLES),
        _each_gate(f"{side}{{}}_gate_bias:{bias}", ["input"]),
        f"{side}projection_weights:{matrix}? {side}projection_bias:{bias}?",
    ]
    return " ".join(groups)


def _lstm_states(side: str = "", end: str = "in") -> str:
    return f"{side}output_state_{end}:T[2] {side}cell_state_{end}:T[2]"


def _norm_weights(side: str = "", kind: str = "T") -> str:
    return _each_gate(f"{side}{{}}_layer_norm_weights:{kind}")


def _rnn_operands(side: str = "") -> str:
    return f"{side}weights:T[2] {side}recurrent_weights:T[2] {side}bias:T[1] {side}hidden_state_in:T[2]"


_LSTM_OPTIONS = "activation:int cell_clip:float projection_clip:float"


def _names_in(parameters: str) -> list[str]:
    """The names in a part of a signature, whose words are `name:kind`."""
    return [word.partition(":")[0] for word in parameters.split()]


def _gates(call: NnapiCall, name: str) -> Gates:
    return by_gate([call.get(name.format(gate)) for gate in GATES])


def _activation(call: NnapiCall) -> Activation:
    return call.choice("activation", ACTIVATIONS)


def _lstm(call: NnapiCall, side: str = "") -> Lstm:
    return Lstm(
        [call.get(name) for name in _names_in(_lstm_weights(side))],
        call[f"{side}output_state_in"],
        call[f"{side}cell_state_in"],
        _activation(call) if "activation" in call else ops.tanh,
        call.number("cell_clip"),
        call.number("projection_clip"),
        _gates(call, side + "{}_layer_norm_weights"),
        _gates(call, side + "aux_input_to_{}_weights"),
    )


def _rnn(call: NnapiCall, side: str = "") -> Rnn:
    weights, recurrent, bias, state = (call[name] for name in _names_in(_rnn_operands(side)))
    return Rnn(weights, recurrent, bias, state, _activation(call), call.get(f"{side}aux_weights"))


def _both_directions(call: NnapiCall, forward: Lstm | Rnn, backward: Lstm | Rnn) -> list[Tensor]:
    merge = call.flag("merge_outputs")
    outputs, states = both_directions(
        forward, backward, call["input"], call.get("aux_input"), call.flag("time_major"), merge
    )
    if len(call.outputs) not in (len(outputs), len(outputs) + len(states)):
        counts = f"{len(outputs)} or {len(outputs) + len(states)} outputs, not {len(call.outputs)}"
        raise call.error("merge_outputs", f"is {merge}, which calls for {counts}")
    return outputs + states


@operation(
    "LSTM",
    f"input:T[2] {_lstm_weights()} {_lstm_states()} {_LSTM_OPTIONS} | {_norm_weights()}"
    f" -> scratch:T[2] {_lstm_states(end='out')} output:T[2]",
    T=FLOAT,
)
def lstm(call: NnapiCall) -> list[Tensor | Value]:
    layer = _lstm(call)
    output, output_state, cell_state = layer.run(call["input"], TimeOrder())
    batch, cells = cell_state.shape
    scratch = ops.full((batch, len(layer.gates) * cells), 0, call.result.dtype)
    return [scratch, output_state, cell_state, output]


@operation(
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
    f"input:T[3] {_lstm_weights()} {_lstm_states()} {_LSTM_OPTIONS} time_major:bool {_norm_weights()}"
    f" -> output:T[3] | {_lstm_states(end='out')}",
    T=FLOAT,
)
def sequence_lstm(call: NnapiCall) -> list[Tensor]:
    return _lstm(call).run(call["input"], TimeOrder(call.flag("time_major")))


_BIDIRECTIONAL_LSTM = (
    f"input:T[3] {_lstm_weights('fw_')} {_lstm_weights('bw_')} {_lstm_states('fw_')} {_lstm_states('bw_')}"
    f" aux_input:T? {_each_gate('fw_aux_input_to_{}_weights:T')}"
    f" {_each_gate('bw_aux_input_to_{}_weights:T')} {_LSTM_OPTIONS} merge_outputs:bool time_major:bool"
    f" {_norm_weights('fw_')} {_norm_weights('bw_')}"
)
_FINAL_STATES = f"{_lstm_states('fw_', 'out')} {_lstm_states('bw_', 'out')}"


@operation(
    "BIDIRECTIONAL_SEQUENCE_LSTM",
    f"{_BIDIRECTIONAL_LSTM} -> fw_output:T[3] bw_output:T[3] | {_FINAL_STATES}",
    f"{_BIDIRECTIONAL_LSTM} -> output:T[3] | {_FINAL_STATES}",
    T=FLOAT,
)
def bidirectional_lstm(call: NnapiCall) -> list[Tensor]:
    return _both_directions(call, _lstm(call, "fw_"), _lstm(call, "bw_"))


def _check_quantized_lstm(operands: DeclaredOperands) -> None:
    output_state, cell_state = operands.operand("output_state_in"), operands.operand("cell_state_in")
    for name in ("output_state_out", "output"):
        operands.require_quantization(name, output_state.scale, output_state.zero_point)
    operands.require_quantization("cell_state_out", cell_state.scale, 0)


@operation(
    "QUANTIZED_LSTM",
    f"input:T[2] {_lstm_weights('', 'W', 'S', 'ints')} output_state_in:T[2] cell_state_in:S[2]"
    f" {_norm_weights(kind='S')} cell_clip:float projection_clip:float"
    f" {_each_gate('{}_intermediate_scale:float', [])} hidden_state_zero_point:int hidden_state_scale:float"
    " -> output_state_out:T[2] cell_state_out:S[2] output:T[2]",
    check=_check_quantized_lstm,
    T=SIGNED,
    W=QUANT8_SYMM,
    S=QUANT16_SYMM,
)
def quantized_lstm(call: NnapiCall) -> list[Tensor]:
    zero_point = call.integer("hidden_state_zero_point")
    if not -128 <= zero_point <= 127:
        raise call.error("hidden_state_zero_point", f"holds {zero_point}; expected -128 to 127")
    hidden = Encoding(dtypes.int8, (call.number("hidden_state_scale"),), (zero_point,))
    sum_scales = [call.number(f"{gate}_intermediate_scale") for gate in GATES]
    output, *states = IntegerLstm(_lstm(call), sum_scales, hidden).run(call["input"], TimeOrder())
    return [*states, output]


def _check_16bit_lstm(operands: DeclaredOperands) -> None:
    for name in ("input", "output_state_in", "output"):
        operands.require_quantization(name, 1 / 128, 128)
    for name in ("cell_state_in", "cell_state_out"):
        operands.require_quantization(name, BASIC_CELL_SCALE, 0)
    weights = operands.operand("input_to_input_weights")
    for gate in GATES:
        for source in ("input", "recurrent"):
            operands.require_quantization(f"{source}_to_{gate}_weights", weights.scale, weights.zero_point)
        operands.require_quantization(f"{gate}_gate_bias", weights.scale / 128, 0)


@operation(
    "QUANTIZED_16BIT_LSTM",
    f"input:T[2] {_each_gate('input_to_{}_weights:T', [])} {_each_gate('recurrent_to_{}_weights:T', [])}"
    f" {_each_gate('{}_gate_bias:ints', [])} cell_state_in:S[2] output_state_in:T[2]"
    " -> cell_state_out:S[2] output:T[2]",
    check=_check_16bit_lstm,
    T=UNSIGNED,
    S=QUANT16_SYMM,
)
def quantized_16bit_lstm(call: NnapiCall) -> list[Value]:
    x, previous, cell = call["input"], call["output_state_in"], call["cell_state_in"]
    # Of the general LSTM's operands, this one lacks the peepholes and the projection.
    weights = [call.get(name) for name in _names_in(_lstm_weights())]
    layer = Lstm(weights, previous, cell, ops.tanh, 0, 0)
    layer.check(x, TimeOrder())
    # Android multiplies [input, previous output] by [recurrent weights, input weights], in those orders.
    halves = (layer.recurrent_weights, layer.input_weights)
    matrix = ops.concat([integer_matrix(*(half[gate] for gate in BASIC_GATES)) for half in halves], 0)
    sums = ops.matmul(x.with_stored(ops.concat([x.stored, previous.stored], 1)).centered, matrix)
    sums += ops.concat([layer.biases[gate].stored for gate in BASIC_GATES], 0)
    output, cell_state = basic_cell(sums, call.operand("input_gate_bias").scale, cell.stored)
    return [cell_state, output]


@operation(
    "RNN", f"input:T[2] {_rnn_operands()} activation:int -> hidden_state_out:T[2] output:T[2]", T=FLOAT
)
def rnn(call: NnapiCall) -> list[Tensor]:
    return _rnn(call).run(call["input"], TimeOrder())


@operation(
    "UNIDIRECTIONAL_SEQUENCE_RNN",
    f"input:T[3] {_rnn_operands()} activation:int time_major:int -> output:T[3] | hidden_state_out:T[2]",
    T=FLOAT,
)
def sequence_rnn(call: NnapiCall) -> list[Tensor]:
    return _rnn(call).run(call["input"], call.choice("time_major", {0: TimeOrder(False), 1: TimeOrder(True)}))


_BIDIRECTIONAL_RNN = (
    f"input:T[3] {_rnn_operands('fw_')} {_rnn_operands('bw_')} aux_input:T? fw_aux_weights:T?"
    " bw_aux_weights:T? activation:int time_major:bool merge_outputs:bool"
)


@operation(
    "BIDIRECTIONAL_SEQUENCE_RNN",
    f"{_BIDIRECTIONAL_RNN} -> fw_output:T[3] bw_output:T[3] | fw_state_out:T[2] bw_state_out:T[2]",
    f"{_BIDIRECTIONAL_RNN} -> output:T[3] | fw_state_out:T[2] bw_state_out:T[2]",
    T=FLOAT,
)
def bidirectional_rnn(call: NnapiCall) -> list[Tensor]:
    return _both_directions(call, _rnn(call, "fw_"), _rnn(call, "bw_"))


@operation(
    "SVDF",
    "input:T[2] feature_weights:T[2] time_weights:T[2] bias:T? state_in:T[2] rank:int activation:int"
    " -> state_out:T[2] output:T[2]",
    T=FLOAT,
)
def svdf(call: NnapiCall) -> list[Tensor | Value]:
    """The state keeps the last slot of each filter's memory free, for the next run's feature."""
    rank = call.integer("rank", at_least=1)
    layer = Svdf(call["feature_weights"], call["time_weights"], call.get("bias"), rank, _activation(call))
    past = ops.slice(layer.memory_of(call["input"], call["state_in"]), 2, stop=-1)
    output, memory = layer.run(call["input"], past, call.result, call.result)
    return [ops.flatten(ops.pad(memory, [0, 0, -1], [0, 0, 1]), 1), output]
