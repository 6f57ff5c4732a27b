import re

import numpy as np
import pytest

from harness import check_twins, random_array, steps_of
from opkiln import ops
from opkiln.backends.cpu.codegen.compiler import assembly
from opkiln.backends.cpu.microkernels.base import ProductSpec
from opkiln.backends.cpu.microkernels.choice import choose_microkernel
from opkiln.backends.cpu.target import TARGETS
from opkiln.graph import dtypes

SIGNS = [("u1", "i1"), ("i1", "i1"), ("u1", "u1"), ("i1", "u1")]


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize(("m", "k", "n"), [(7, 37, 19), (1, 4, 70), (30, 0, 3)])
def test_integer_matmul_is_exact(left, right, m, k, n, target):
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (2, m, k), left), random_array(rng, (k, n), right)
    a[0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).min  # pairs of these overflow 16 bits
    zeros = random_array(rng, (m, 1), left), random_array(rng, n, right)
    check_twins(lambda a, b, za, zb: ops.matmul(ops.center(a, za), ops.center(b, zb)), a, b, *zeros)
    check_twins(lambda a: ops.matmul(ops.center(a, 3), ops.center(ops.constant(b))), a)


@pytest.mark.parametrize("seed", range(16))
def test_integer_convolution_is_exact(seed, target):
    rng = np.random.default_rng(seed)
    left, right = SIGNS[seed % 4]
    groups, channels, outputs = [(1, 3, 20), (1, 70, 5), (21, 1, 1), (2, 5, 3), (16, 1, 2)][seed % 5]
    window = {
        name: rng.integers(low, 3, 2).tolist() for name, low in [("strides", 1), ("before", 0), ("after", 0)]
    }
    x = random_array(rng, (2, 7, 9, groups * channels), left)
    filters = random_array(rng, (*rng.integers(1, 5, 2), channels, groups * outputs), right)
    filter_zero = 128 if right == "u1" and seed < 8 else 0

    def build(x, zero):
        return ops.conv(ops.center(x, zero), ops.center(ops.constant(filters), filter_zero), groups, **window)

    check_twins(build, x, random_array(rng, (), left))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4"])
@pytest.mark.parametrize("rounding", ["even", "away"])
def test_quantize_rounds_ties_and_saturates(dtype, rounding, target):
    halves = np.arange(-600, 600, dtype=np.float32) / 2
    near = [np.nextafter(halves, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([halves, *near, np.float32([np.inf, -np.inf, np.nan, 1e30, -1e30])])
    check_twins(
        lambda x, zero: [ops.quantize(x, scale, zero, rounding) for scale in (1, 0.3)], x, np.array(3, dtype)
    )


@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_a_quantize_dequantize_network_stays_in_integers(dtype):
    rng = np.random.default_rng(1)
    weights = [random_array(rng, shape, np.int8) for shape in [(16, 3, 3, 16), (16, 3, 3, 1)]]
    scales = 2.0 ** -rng.integers(8, 11, (16, 1, 1, 1))  # powers of two, so that both back ends round alike

    def build(x):
        zero = ops.constant(5, x.dtype)
        for w, groups in zip(weights, (1, 16), strict=True):
            filters = ops.move_axis(
                ops.dequantize(ops.constant(w), ops.constant(scales, dtypes.float32)), 0, -1
            )
            y = ops.conv(ops.dequantize(x, 0.5, zero), filters, groups, before=(1, 1), after=(1, 1))
            x = ops.pool("max", ops.quantize(ops.relu(y), 2.0, zero), (2, 2))
        return x

    x = random_array(rng, (1, 8, 8, 16), dtype)
    check_twins(build, x, dynamic=False)
    products = [step.kernel for step in steps_of(build, x) if step.kernel.startswith(("conv", "depthwise"))]
    assert len(products) == 2
    assert all("cast" in kernel and "quantize" in kernel for kernel in products)


@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("avx512-vnni", dtypes.uint8, "vpdpbusd.*zmm"),
        ("avx2-vnni", dtypes.uint8, "vpdpbusd.*ymm"),
        ("neon-dot", dtypes.int8, "sdot"),
        ("avx2", dtypes.int16, "vpmaddwd"),
        ("neon", dtypes.int16, "sm(ull|lal)"),
    ],
)
def test_each_target_uses_its_dot_product(name, dtype, instruction):
    spec = ProductSpec(dtype, dtypes.int8 if dtype.itemsize == 1 else dtype, 64)
    assert re.search(instruction, assembly(choose_microkernel(TARGETS[name], spec), TARGETS[name]))
