"""A small transformer and a small CNN, as ONNX models with random weights."""

import numpy as np
import onnx

from harness import onnx_model

_TRANSFORMER = """g (int64[batch, length] ids, int64[batch, length] mask) => ({T}[batch, 5] y)
    <int64[4] heads = {{0, 0, 2, 16}}, int64[3] joined = {{0, 0, 32}},
     int64[2] middle = {{1, 2}}, int64[1] one = {{1}}> {{
    embedded = Gather(table, ids)
    x = LayerNormalization(embedded, gain, shift)
    qs = MatMul(x, wq)   q4 = Reshape(qs, heads)   q = Transpose<perm=[0, 2, 1, 3]>(q4)
    ks = MatMul(x, wk)   k4 = Reshape(ks, heads)   k = Transpose<perm=[0, 2, 3, 1]>(k4)
    vs = MatMul(x, wv)   v4 = Reshape(vs, heads)   v = Transpose<perm=[0, 2, 1, 3]>(v4)
    raw = MatMul(q, k)   scaled = Mul(raw, quarter)
    mask4 = Unsqueeze(mask, middle)   seen = Cast<to=9>(mask4)   scores = Where(seen, scaled, low)
    weights = Softmax(scores)
    mixed = MatMul(weights, v)   turned = Transpose<perm=[0, 2, 1, 3]>(mixed)
    attended = Reshape(turned, joined)
    both = Add(x, attended)
    up = MatMul(both, w1)   biased = Add(up, b1)   active = Gelu(biased)   down = MatMul(active, w2)
    pooled = ReduceMean<keepdims=0>(down, one)
    logits = MatMul(pooled, head)
    y = LogSoftmax(logits) }}"""
_CNN = """g ({T}[batch, 3, height, width] x) => ({T}[batch, 5] y) {{
    stem = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w0, b0)   active = Relu(stem)
    pooled = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(active)
    each = Conv<group=16, pads=[1, 1, 1, 1]>(pooled, w1)
    mixed = Conv(each, w2)   residual = Add(mixed, pooled)
    larger = ConvTranspose<strides=[2, 2]>(residual, w3)
    mean = GlobalAveragePool(larger)   flat = Flatten(mean)
    y = Gemm(flat, head) }}"""


def _with_weights(text, dtype, shapes, **scalars):
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    model = onnx_model(text.format(T={"float32": "float"}.get(dtype.name, dtype.name)), 22)
    arrays = {name: rng.standard_normal(shape) * 0.25 for name, shape in shapes.items()} | scalars
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x).astype(dtype), name) for name, x in arrays.items()
    )
    return model


def transformer(dtype="float32"):
    shapes = {
        "table": (50, 32),
        "gain": 32,
        "shift": 32,
        "w1": (32, 48),
        "b1": 48,
        "w2": (48, 32),
        "head": (32, 5),
    }
    shapes |= dict.fromkeys(("wq", "wk", "wv"), (32, 32))
    return _with_weights(_TRANSFORMER, dtype, shapes, quarter=0.25, low=-1e4)


def sentences(batch, length):
    rng = np.random.default_rng(length)
    return {
        "ids": rng.integers(0, 50, (batch, length)),
        "mask": (rng.random((batch, length)) < 0.8).astype(np.int64),
    }


def cnn(dtype="float32"):
    shapes = {
        "w0": (16, 3, 3, 3),
        "b0": 16,
        "w1": (16, 1, 3, 3),
        "w2": (16, 16, 1, 1),
        "w3": (16, 8, 3, 3),
        "head": (8, 5),
    }
    return _with_weights(_CNN, dtype, shapes)


def pictures(batch, side, dtype="float32"):
    return {"x": np.random.default_rng(side).standard_normal((batch, 3, side, side)).astype(dtype)}
