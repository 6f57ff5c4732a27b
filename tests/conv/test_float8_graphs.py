"""ONNX graphs that dequantize float8 around a product."""

import numpy as np
import onnx
import pytest

import opkiln
from harness import assert_same, onnx_model, random_array

SHAPES = {
    "Conv<pads=[1,0,1,2], strides=[2,1], group=2>": ((2, 8, 9, 9), (34, 4, 3, 3), 0),
    "ConvTranspose<strides=[2,3], pads=[1,0,0,1]>": ((2, 8, 5, 5), (8, 34, 3, 3), 1),
    "MatMul": ((2, 7, 40), (40, 34), 1),
    "Gemm<transB=1>": ((7, 40), (34, 40), 0),
}


def sessions(product, x, w, scale_type, zero=0):
    rng, axis = np.random.default_rng(1), SHAPES[product][2]
    quantized = x.dtype.itemsize == 1
    kind, scales = (
        onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(t))).lower()
        for t in (x.dtype, scale_type)
    )
    model = onnx_model(
        f"""g ({kind}[] x) => ({scales}[] y) {{
            a = {"DequantizeLinear(x, x_scale, zero)" if quantized else "Identity(x)"}
            b = DequantizeLinear<axis={axis}>(w, w_scale)
            sums = {product}(a, b)
            y = Relu(sums)
        }}"""
    )
    stored = {
        "w": w,
        "w_scale": rng.uniform(0.5, 2, 34).astype(scale_type),
        "x_scale": np.array(0.3, scale_type),
    }
    stored["zero"] = np.array(zero, x.dtype)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in stored.items()
    )
    return [opkiln.InferenceSession(model, backend=backend) for backend in ("cpu", "reference")]


@pytest.mark.parametrize("product", SHAPES)
@pytest.mark.parametrize(
    ("x_type", "w_type", "scale_type"),
    [
        ("float8_e5m2", "float8_e4m3fn", "float32"),
        ("float8_e4m3fnuz", "float8_e4m3fnuz", "float16"),
        ("float32", "float8_e4m3fn", "float32"),
    ],
)
def test_one_kernel_reads_the_bytes(product, x_type, w_type, scale_type):
    rng = np.random.default_rng(0)
    x, w = random_array(rng, SHAPES[product][0], x_type), random_array(rng, SHAPES[product][1], w_type)
    ours, reference = sessions(product, x, w, scale_type)
    for batch in (x, np.concatenate([x, x[:1]]), x[:0]):
        assert_same(ours.run(None, {"x": batch})[0], reference.run(None, {"x": batch})[0])
    assert {step.kernel.split(" + ")[0] for step in ours.profile({"x": x}, 1)} <= {"tiled product", "copy"}


def test_a_zero_point_is_still_subtracted():
    rng = np.random.default_rng(0)
    x, w = (random_array(rng, shape, "float8_e4m3fn") for shape in SHAPES["MatMul"][:2])
    ours, reference = sessions("MatMul", x, w, "float32", zero=1.5)
    assert_same(ours.run(None, {"x": x})[0], reference.run(None, {"x": x})[0])
