"""The LSTM that ONNX Runtime's dynamic quantiser writes."""

from typing import Any

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators.microsoft.domain import microsoft
from opkiln.frontends.onnx.operators.microsoft.quantized_weights import dynamic_quantize_matmul
from opkiln.frontends.onnx.operators.recurrent import RecurrentLayer, run_lstm
from opkiln.graph import Value


@microsoft("DynamicQuantizeLSTM", rest=[RecurrentLayer])
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *quantization: Value | None,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    """The whole input is quantized at once, and the hidden state anew at every step."""
    given = [parameter for parameter in quantization if parameter is not None]
    if len(given) != 4:
        raise ModelError("W and R each need a scale and a zero point")
    layer = RecurrentLayer(**attributes)
    hidden = layer.checked_hidden_size(x, ops.move_axis(w, 1, 2), ops.move_axis(r, 1, 2), gates=4)
    w_scale, w_zero_point, r_scale, r_zero_point = given
    matrices = []
    for side in layer.directions:
        input_weights = [ops.take(part, side) for part in (w, w_scale, w_zero_point)]
        recurrent_weights = [ops.take(part, side) for part in (r, r_scale, r_zero_point)]
        matrices.append((input_weights, recurrent_weights))
    initial = [initial_h, initial_c]
    return run_lstm(
        layer, dynamic_quantize_matmul, x, hidden, matrices, bias, lengths, initial, peepholes, input_forget
    )
