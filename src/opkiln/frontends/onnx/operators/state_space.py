"""Sequence operators that hand a state of fixed size from one call to the next."""

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.operators import attention_core as core
from opkiln.frontends.onnx.operators.ranks import require_rank
from opkiln.frontends.onnx.registry import operator
from opkiln.frontends.onnx.scope import NodeContext
from opkiln.graph import Value, current, dtypes
from opkiln.ops.checks import require_float, require_shape

_UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
"""Whether each rule takes a decay, and whether it takes a beta."""


@operator("LinearAttention", since=27)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    node: NodeContext,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
) -> list[Value]:
    require_float(query, "attention")
    if update_rule not in _UPDATE_RULES:
        raise ModelError(f"unknown update_rule {update_rule!r}")
    if _UPDATE_RULES[update_rule] != (decay is not None, beta is not None):
        raise ModelError(f"the inputs decay and beta do not fit the update_rule {update_rule!r}")
    if v_num_heads and q_num_heads != kv_num_heads:
        raise ModelError("v_num_heads needs q_num_heads to equal kv_num_heads")
    operands = {"the query": query, "the key": key, "the value": value, "decay": decay, "beta": beta}
    for name, x in operands.items():
        if x is not None:
            require_rank(x, 3, name)
    batch, length, _ = query.shape
    heads = v_num_heads or kv_num_heads

    def by_token(x: Value, count: int, name: str, wanted: int = 0) -> Value:
        """As `[length, batch, heads, 1, width]`, each head repeated until there are `wanted`."""
        require_shape(x, (batch, length, x.shape[-1]), name)
        rows = ops.unsqueeze(ops.move_axis(core.split_heads(ops.widen(x), count), 2, 0), 3)
        repeats = core.group_size(wanted or count, count)
        return ops.reshape(
            ops.tile(rows, [1, 1, 1, repeats, 1]), (length, batch, count * repeats, 1, rows.shape[4])
        )

    tokens = {
        "query": by_token(query, q_num_heads, "the query", v_num_heads),
        "key": by_token(key, kv_num_heads, "the key", heads),
        "value": by_token(value, heads, "the value"),
    }
    shape = (batch, heads, tokens["key"].shape[4], tokens["value"].shape[4])
    if decay is not None:
        tokens["retention"] = ops.exp(by_token(decay, heads, "the decay"))
    if beta is not None:
        tokens["rate"] = by_token(beta, current().guards.fix(beta.shape[-1]), "beta")
    initial = ops.full(shape, 0, query.dtype) if past_state is None else past_state
    require_shape(initial, shape, "past_state")

    def body(time: Value, carried: list[Value], given: list[Value]) -> tuple[None, list[Value], list[Value]]:
        token = {name: ops.take(x, time) for name, x in zip(tokens, given, strict=True)}
        (state,) = carried
        update = token["value"]
        if "retention" in token:
            state *= ops.move_axis(token["retention"], 3, 2)
        if "rate" in token:
            update = token["rate"] * (update - ops.matmul(token["key"], state))
        state += ops.move_axis(token["key"], 3, 2) * update
        output = core.per_head_product(token["query"], state)
        results = [output, state] if node.wants(2) else [output]
        return None, [state], results

    start = ops.cast(ops.relabel(initial, shape), dtypes.arithmetic_type(query.dtype))
    (final,), (outputs, *states) = ops.loop(body, [start], list(tokens.values()), trips=length)
    output = ops.move_axis(ops.flatten(outputs, 2), 0, 1) * (scale or core.default_scale(tokens["query"]))
    kept = [final, *(ops.move_axis(x, 0, 1) for x in states)]
    return [ops.cast(output, query.dtype), *(ops.cast(x, initial.dtype) for x in kept)]


@operator("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    if activation not in ("none", "silu", "swish"):
        raise ModelError(f"unknown activation {activation!r}")
    require_rank(x, 3, "the input")
    require_rank(weight, 3, "the weight")
    batch, channels, length = x.shape
    taps = current().guards.fix(weight.shape[-1])
    if min(taps, dilation) < 1:
        raise ModelError("the kernel size and the dilation must be at least 1")
    require_shape(weight, (channels, 1, taps), "the weight")
    shape = (batch, channels, (taps - 1) * dilation)
    past_state = ops.full(shape, 0, x.dtype) if past_state is None else past_state
    require_shape(past_state, shape, "past_state")
    history = ops.concat([past_state, x], 2)
    # Kernels have a few taps, whose shifted products fuse into one pass over channels-first data.
    products = [
        ops.widen(ops.narrow(history, 2, tap * dilation, length)) * ops.widen(ops.take(weight, tap, 2))
        for tap in range(taps)
    ]
    total = sum(products[1:], products[0])
    if bias is not None:
        require_shape(bias, (channels,), "the bias")
        total += ops.along(ops.widen(bias), 1, 3)
    output = total if activation == "none" else total * ops.sigmoid(total)
    return [ops.cast(output, x.dtype), ops.narrow(history, 2, length, shape[2])]
