"""Random convolution problems, and their results from the definition, in float64."""

import itertools

import numpy as np

from opkiln import conv
from opkiln.graph import dtypes

FLOATS = [*dtypes.FLOAT8, dtypes.float16, dtypes.bfloat16, dtypes.float32]


def small_integers(rng, shape, dtype):
    """Every type holds them, and float32 holds their sums, so results can be compared exactly."""
    return rng.integers(-3, 4, shape).astype(np.float32).astype(dtype)


def operands_for(problem, rng):
    return [
        small_integers(rng, *kind) for kind in zip(problem.operand_shapes, problem.operand_types, strict=True)
    ]


def random_problem(rng, direction, dtype, style="any", **keywords):
    """`style` steers toward what one solver takes."""
    rank = 2 if style == "winograd" else int(rng.integers(1, 4))

    def each(low, high):
        return [int(n) for n in rng.integers(low, high + 1, rank)]

    size, stride, dilation, groups = each(1, 3), each(1, 3), each(1, 2), int(rng.choice([1, 1, 2, 3]))
    padding = list(zip(each(0, 3), each(0, 3), strict=True))
    channels, outputs = (int(rng.choice([1, 2, 5, 17, 35])) for _ in range(2))
    if style == "winograd":
        size, stride, dilation, groups = [3, 3], [1, 1], [1, 1], 1
    elif style == "matmul":
        size, padding, groups = [1] * rank, 0, 1
    elif style == "depthwise":
        groups, channels, outputs = int(rng.choice([2, 19])), 1, 1
    transposed, last = bool(rng.random() < 0.3), bool(rng.random() < 0.5)
    space = each(7, [40, 19, 9][rank - 1])
    extra = [int(rng.integers(max(pair))) if transposed else 0 for pair in zip(stride, dilation, strict=True)]
    filters = (groups * channels, outputs) if transposed else (groups * outputs, channels)
    shapes = [(int(rng.integers(1, 4)), groups * channels, *space), (*filters, *size)]
    return conv.Problem(
        *((first, *rest, second) if last else (first, second, *rest) for first, second, *rest in shapes),
        dtype,
        direction,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        layout="NHWC" if last else "NCHW",
        transposed=transposed,
        output_padding=extra,
        **keywords,
    )


def exact(problem, first, second):
    """One triple of (image, filter, result) cells at a time, for all channels."""
    names = {"forward": "xwy", "backward_data": "ywx", "backward_weights": "yxw"}[problem.direction]
    arrays = first.astype(np.float64), second.astype(np.float64), np.zeros(problem.result_shape)
    tensors = {
        name: x if problem.channels_last else np.moveaxis(x, 1, -1)
        for name, x in zip(names, arrays, strict=True)
    }
    wide, narrow = ("y", "x") if problem.transposed else ("x", "y")
    letters = {wide: "npgc", narrow: "npgk", "w": "gkc"}
    spaces = [tensors[name].shape[1:-1] for name in (narrow, wide)]
    for tap in itertools.product(*map(range, tensors["w"].shape[1:-1])):
        places = np.indices(spaces[0]).reshape(len(tap), -1).T
        cells = places * problem.stride + np.multiply(tap, problem.dilation) - np.array(problem.padding)[:, 0]
        inside = ((cells >= 0) & (cells < spaces[1])).all(1)
        at = {
            wide: (slice(None), *cells[inside].T),
            narrow: (slice(None), *places[inside].T),
            "w": (slice(None), *tap),
        }

        def by_group(name, at=at):
            x, groups = tensors[name][at[name]], problem.groups
            if name == "w":
                return x.reshape(groups, len(x) // groups, x.shape[1])
            return x.reshape(*x.shape[:2], groups, x.shape[2] // groups)

        sums = np.einsum(
            "{},{}->{}".format(*map(letters.get, names)), *map(by_group, names[:2]), optimize=True
        )
        tensors[names[2]][at[names[2]]] += sums.reshape(tensors[names[2]][at[names[2]]].shape)
    return arrays[2]
