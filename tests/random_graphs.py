"""Seeded random graphs over the primitives, for comparing back ends.

Inputs are small whole numbers, so most results are exact in every type. Steps with a jump in them, such as
comparisons, are applied only to values that are, since a rounding error would move the jump.

Every other graph starts with one of the patterns that the passes and solvers look for, or a near miss of it.
"""

import contextlib
import random

import numpy as np

from opkiln import OpkilnError, ops
from opkiln.graph import dims, dtypes
from random_patterns import Patterns

TYPES = [dtypes.float32] * 5 + [dtypes.float64, dtypes.int32, dtypes.int64, dtypes.int8]
SIZES = [1, 1, 2, 3, 4, 5, 8, 17, 33]


class RandomGraph(Patterns):
    def __init__(self, seed):
        self.seed = seed
        rng = random.Random(seed)
        shape = [rng.choice(["a", "b", "c", rng.choice(SIZES)]) for _ in range(rng.randint(1, 4))]
        self.declared = [shape, [rng.choice([dim, dim, 1]) for dim in shape[rng.randrange(len(shape)) :]]]
        self.dtype = rng.choice(TYPES)
        self.pattern = None
        if seed % 2:
            self.pattern, self.declared = self.choose_pattern(rng)
            self.dtype = dtypes.float32

    def inputs(self, call):
        rng = np.random.default_rng([self.seed, call])
        sizes = {name: int(rng.choice([*SIZES[:-1], 0] if call else SIZES[2:-1])) for name in "abc"}
        shapes = ([sizes.get(dim, dim) for dim in shape] for shape in self.declared)
        return [rng.integers(-4, 5, shape).astype(self.dtype) for shape in shapes]

    def build(self, *inputs):
        self.rng, self.values, self.inexact = random.Random(self.seed), list(inputs), set()
        steps = [getattr(self, name) for name in sorted(vars(RandomGraph)) if name.startswith("step_")]
        if self.pattern:
            self.read = []
            self.values.append(self.pattern(*inputs))
        for _ in range(self.rng.randint(0, 3) if self.pattern else self.rng.randint(3, 12)):
            self.read = []
            with contextlib.suppress(OpkilnError):  # the step does not fit its operands
                result = self.rng.choice([*steps, self.step_arithmetic, self.step_transpose])(self.pick())
                if result is not None and 1 <= result.rank <= 5 and dims.example(result.size) < 200_000:
                    if self.inexact.intersection(self.read):
                        self.inexact.add(result)
                    self.values.append(result)
        other = self.values[len(inputs)] if self.pattern else self.rng.choice(self.values)
        return [self.values[-1], other]

    def pick(self, like=None):
        fitting = [x for x in self.values if like is None or x.dtype == like.dtype]
        self.read.append(self.rng.choice(fitting[-2:] if self.rng.random() < 0.7 else fitting))
        return self.read[-1]

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def weights(self, shape, dtype):
        return ops.constant(
            np.random.default_rng(self.rng.randrange(99)).integers(-1, 2, shape).astype(dtype)
        )

    def computed(self, weights, x):
        """The same weights, but not as a constant."""
        return weights + ops.clip(ops.reduce("add", x), 0, 0)

    def rounded(self, x):
        self.inexact.add(x)
        return x

    def tamed(self, x):
        """Kept small, so that sums stay exact and errors do not build up."""
        return ops.clip(x, -4, 4) if self.inexact.isdisjoint(self.read) else ops.tanh(x / 64)

    def step_arithmetic(self, x):
        function = self.rng.choice(["add", "sub", "mul", "max", "min"])
        result = ops.elementwise(
            function, x, self.pick(x) if self.rng.random() < 0.7 else self.rng.randint(-3, 3)
        )
        return self.tamed(result) if function == "mul" else result

    def step_curve(self, x):
        return self.rounded(self.rng.choice([ops.tanh, ops.sigmoid, ops.erf, ops.gelu, ops.sin])(x))

    def step_select(self, x):
        return None if x in self.inexact else ops.where(x < 1, self.pick(x), -x)

    def step_cast(self, x):
        narrow = self.rng.choice([*TYPES, dtypes.float16, dtypes.bfloat16, dtypes.bool_])
        return None if x in self.inexact else ops.cast(ops.cast(x, narrow), self.rng.choice(TYPES))

    def step_transpose(self, x):
        return ops.transpose(x, self.rng.sample(range(x.rank), x.rank))

    def step_reshape(self, x):
        axis = self.axis(x)
        halves = (*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :])
        choices = [
            lambda: ops.flatten(x, axis, axis + 2),
            lambda: ops.unsqueeze(x, axis),
            lambda: ops.reshape(x, halves),
        ]
        return self.rng.choice(choices)()

    def step_slice(self, x):
        start, stop = (self.rng.choice([None, None, self.rng.randint(-4, 5)]) for _ in range(2))
        return ops.slice(x, self.axis(x), start, stop, self.rng.choice([1, 1, 2, -1, -3]))

    def step_tile(self, x):
        return ops.tile(x, [self.rng.choice([1, 1, 2]) for _ in x.shape])

    def step_concat(self, x):
        return ops.concat([x, self.rng.choice([self.pick(x), -x]), x][: self.rng.randint(2, 3)], self.axis(x))

    def step_pad(self, x):
        before, after = ([self.rng.choice([0, 0, 0, 1, 2, -1]) for _ in x.shape] for _ in range(2))
        return ops.pad(
            x, before, after, self.rng.randint(0, 1), self.rng.choice(["constant"] * 3 + ["edge", "reflect"])
        )

    def step_gather(self, x):
        axis = self.axis(x)
        indices = self.weights(self.rng.choice([(), (3,), (2, 9)]), np.int64)
        return ops.take(x, indices, axis)

    def step_sorted(self, x):
        axis = self.axis(x)
        return None if x in self.inexact else ops.take_along_axis(x, ops.argsort(x, axis), axis)

    def step_scatter(self, x):
        indices = self.weights(3, np.int64)
        return ops.scatter(x, indices, -ops.take(x, indices), self.rng.choice(["replace", "add", "max"]))

    def step_reduce(self, x):
        axes = self.rng.sample(range(x.rank), self.rng.randint(1, x.rank))
        return self.tamed(
            ops.reduce(self.rng.choice(["add", "max", "min"]), x, axes, self.rng.random() < 0.6)
        )

    def step_scan(self, x):
        if x not in self.inexact and self.rng.random() < 0.5:
            return ops.arg_reduce("max", x, self.axis(x), keepdims=True)
        return self.tamed(ops.accumulate("add", x, self.axis(x)))

    def step_rows(self, x):
        axis = self.axis(x)
        deviation = x - ops.mean(x, [axis], keepdims=True)
        written_out = deviation / ops.sqrt(ops.mean(deviation * deviation, [axis], keepdims=True) + 1)
        return self.rounded(self.rng.choice([ops.softmax(x, axis), ops.normalize(x, 1), written_out]))

    def step_matmul(self, x):
        if isinstance(x.shape[-1], int) and self.rng.random() < 0.6:
            return self.tamed(ops.matmul(x, self.weights((x.shape[-1], self.rng.choice(SIZES)), x.dtype)))
        return self.tamed(ops.matmul(x, ops.move_axis(self.pick(x), -1, -2)))

    def step_attention(self, x):
        keys = self.pick(x)
        if self.inexact.intersection(self.read) and not dims.at_most(x.shape[-1], 256):
            return None  # the scores would be so large that softmax magnifies their rounding
        scores = ops.matmul(x, ops.move_axis(keys, -1, -2)) / 16
        if self.rng.random() < 0.5:
            scores += ops.where(ops.iota(scores.shape[-1]) < 3, ops.constant(0, x.dtype), -100)
        return self.rounded(ops.matmul(ops.softmax(scores), keys))

    def step_window(self, x):
        rank, channels = x.rank - 2, x.shape[-1]
        if rank < 1:
            return None
        size, strides, before, after = (
            [self.rng.randint(low, high) for _ in range(rank)]
            for low, high in [(1, 3), (1, 2), (0, 1), (0, 1)]
        )
        window = {"strides": strides, "before": before, "after": after}
        if not isinstance(channels, int) or channels == 0 or self.rng.random() < 0.3:
            return self.tamed(ops.pool(self.rng.choice(["add", "max"]), x, size, **window))
        groups = self.rng.choice([1, channels])
        filters = self.weights(
            (*size, channels // groups, groups * self.rng.choice([1, 2, 17 if groups == 1 else 1])), x.dtype
        )
        if self.rng.random() < 0.3:
            filters = self.computed(filters, x)
        return self.tamed(
            self.rng.choice([ops.conv, ops.conv, ops.conv_transpose])(x, filters, groups, **window)
        )

    def step_loop(self, x):
        def body(number, carried, captured):
            return None, [ops.maximum(-carried[0], captured[0] - 1)], [ops.take(carried[0], number)]

        carried, stacked = ops.loop(body, [x], [x], trips=x.shape[0])
        return self.rng.choice(carried + stacked)
