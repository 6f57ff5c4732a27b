import dataclasses

import numpy as np
import pytest

from convolutions import FLOATS, exact, operands_for, random_problem
from harness import assert_same, program, random_array, steps_of
from opkiln import DeviceTensor, InputError, conv, ops
from opkiln.backends.gpu import launch
from opkiln.backends.gpu.opening import open_device
from opkiln.graph import dtypes

each_direction = pytest.mark.parametrize("direction", conv.Direction)


def small_problem(direction, dtype, **keywords):
    return conv.Problem(
        (2, 6, 7, 5), (4, 3, 3, 2), dtype, direction, stride=(2, 1), padding=1, groups=2, **keywords
    )


@each_direction
@pytest.mark.parametrize("solver", ["direct", "implicit_gemm"])
@pytest.mark.parametrize(
    "dtype", [*FLOATS, dtypes.int8, ("float8_e5m2", "float8_e4m3fn"), ("float8_e5m2", "bfloat16")], ids=str
)
def test_every_type_is_exact(direction, solver, dtype):
    problem = small_problem(direction, dtype, out_dtype="float32")
    operands = operands_for(problem, np.random.default_rng(0))
    np.testing.assert_array_equal(
        conv.run(problem, *operands, backend="gpu", solver=solver), exact(problem, *operands)
    )


@each_direction
@pytest.mark.parametrize("seed", range(5))
def test_random_geometry(direction, seed):
    rng = np.random.default_rng([seed, len(direction)])
    while (problem := random_problem(rng, direction, "float8_e4m3fn", out_dtype="float32")).flops > 3e6:
        pass
    operands = operands_for(problem, rng)
    np.testing.assert_array_equal(conv.run(problem, *operands, backend="gpu"), exact(problem, *operands))


@each_direction
@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e4m3fnuz", ("float8_e5m2", "float8_e4m3fn")], ids=str
)
def test_float8_goes_to_the_dot_as_it_is(direction, dtype, monkeypatch):
    """The interpreter's own float8 product is right for these numbers, though not for all."""
    device = open_device()
    if device.chip.vendor == "interpreter":
        pytest.importorskip("triton", "3.9" if "fnuz" in str(dtype) else "3.6")
        monkeypatch.setattr(device, "chip", dataclasses.replace(device.chip, dot_types=dtypes.FLOAT8))
    problem = small_problem(direction, dtype, out_dtype="float32")
    operands = operands_for(problem, np.random.default_rng(0))
    result = conv.run(problem, *operands, backend="gpu", solver="implicit_gemm")
    np.testing.assert_array_equal(result, exact(problem, *operands))


@pytest.mark.parametrize("keywords", [{}, {"rounding": "stochastic", "seed": 3}, {"scale": 100.0}])
def test_rounding_is_that_of_the_cpu(keywords):
    problem = small_problem("forward", "float16", out_dtype="float8_e4m3fn", round_to="float8_e5m2")
    x, w = (operand * np.float16(1.1) for operand in operands_for(problem, np.random.default_rng(0)))
    gpu, cpu = (conv.run(problem, x, w, backend=name, **{"scale": 0.3} | keywords) for name in ("gpu", "cpu"))
    np.testing.assert_array_equal(gpu, cpu)


@pytest.mark.parametrize("solver", ["direct", "implicit_gemm"])
def test_a_long_sum_is_shared_between_programs(solver):
    problem = conv.Problem(
        (3, 2, 150, 130), (1, 2, 1, 1), "float8_e4m3fn", "backward_weights", out_dtype="float32"
    )
    operands = operands_for(problem, np.random.default_rng(0))
    assert {x.name: x.workspace for x in conv.solvers(problem, backend="gpu")}[solver] > 0
    np.testing.assert_array_equal(
        conv.run(problem, *operands, backend="gpu", solver=solver), exact(problem, *operands)
    )


@each_direction
def test_tensors_stay_on_the_device(direction):
    problem, device = small_problem(direction, "float8_e5m2", out_dtype="float16"), open_device()
    first, second = operands_for(problem, np.random.default_rng(0))
    result = conv.run(problem, device.upload(first), second, backend="gpu")
    assert isinstance(result, DeviceTensor)
    np.testing.assert_array_equal(result.numpy(), exact(problem, first, second))
    assert (
        conv.run(problem, device.upload(first), device.upload(second), scale=2, backend="gpu", out=result)
        is result
    )
    np.testing.assert_array_equal(result.numpy(), 2 * exact(problem, first, second))
    with pytest.raises(InputError, match='only backend="gpu"'):
        conv.run(problem, device.upload(first), second)
    with pytest.raises(InputError, match="out must be"):
        conv.run(problem, device.upload(first), second, backend="gpu", out=result.numpy())


@each_direction
def test_the_64_bit_form_of_each_kernel(direction, monkeypatch):
    monkeypatch.setattr(launch, "MAX_INT32_INDEX", 0)
    test_every_type_is_exact(direction, "implicit_gemm", "float8_e4m3fn")
    test_a_long_sum_is_shared_between_programs("direct")


def test_offsets_beyond_32_bits(tmp_path):
    device, shape = open_device(), (3, 1 << 16, 1 << 15)
    if device.chip.vendor != "interpreter":
        pytest.skip("the tensor is a sparse file, which only the interpreter can use in place")
    sparse = np.memmap(tmp_path / "x", np.int8, "w+", shape=shape)
    sparse[:, -2:, -3:] = corner = random_array(np.random.default_rng(0), (3, 2, 3), np.int8)
    x = DeviceTensor(shape, sparse.dtype, device.borrow(sparse.ctypes.data, sparse.nbytes), device)

    def build(x):
        part = ops.slice(ops.slice(x, 1, -2), 2, -3)
        return (
            part,
            ops.reduce("max", part, [0]),
            ops.matmul(ops.move_axis(part, 0, 1), ops.constant(np.eye(3, dtype=np.int8))),
        )

    run = program(build, [None], "gpu")
    for arrays in ([device.upload(corner)], [x]):  # one plan serves both
        for got, wanted in zip(run(arrays), program(build, [None], "reference")([corner]), strict=True):
            assert_same(got.numpy(), wanted)


def test_float8_attention_is_one_kernel():
    def build(q, k, v):
        q, k, v = (ops.dequantize(x, scale) for x, scale in zip((q, k, v), (0.5, 0.25, 2.0), strict=True))
        return ops.cast(ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2))), v), dtypes.float16)

    arrays = [random_array(np.random.default_rng(seed), (2, 70, 32), "float8_e4m3fn") for seed in range(3)]
    assert_same(*(program(build, [None] * 3, name)(arrays)[0] for name in ("gpu", "reference")))
    assert [step.kernel.split()[0] for step in steps_of(build, *arrays, backend="gpu")] == ["attention"]


@pytest.mark.parametrize("solver", ["direct", "implicit_gemm"])
@pytest.mark.parametrize(("space", "stride"), [((12, 9), (4, 2)), ((50, 45), (40, 41))])
def test_data_gradients_of_patches_and_of_long_strides(solver, space, stride):
    problem = conv.Problem(
        (1, 2, *space), (3, 2, 4, 2), "float8_e5m2", "backward_data", stride=stride, out_dtype="float32"
    )
    operands = operands_for(problem, np.random.default_rng(0))
    np.testing.assert_array_equal(
        conv.run(problem, *operands, backend="gpu", solver=solver), exact(problem, *operands)
    )
