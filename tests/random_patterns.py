"""The patterns that passes and solvers rewrite, with random variations, for `random_graphs` to start from."""

import numpy as np

from opkiln import ops
from opkiln.graph import dtypes


class Patterns:
    """Each pattern takes two float32 inputs of small whole numbers."""

    def choose_pattern(self, rng):
        """A pattern and the shapes that its inputs are declared with."""
        channels, depth = rng.choice([16, 19, 32]), rng.choice([1, 4, 17, 32])
        length = rng.choice(["b", "b", 9, 70])
        image = [rng.choice(["a", 1]), rng.choice(["b", 32]), "c"]
        return rng.choice(
            [
                (self.large_convolution, [[*image, channels], [channels]]),
                (self.attention, [["a", 2, length, depth], ["a", rng.choice([1, 2]), "c", depth]]),
                (self.quantized_product, [["a", "b", "c", depth], [depth]]),
                (self.narrow_weights, [[rng.choice(["a", 30]), 256], [1]]),
                (self.written_out_norm, [["a", length, depth], [depth]]),
                (self.channels_first_block, [["a", depth, "b", "c"], [depth, 1, 1]]),
            ]
        )

    def learned(self, *shape):
        """Weights for which a sum of products with the inputs is about 1."""
        weights = np.random.default_rng(self.rng.randrange(99)).standard_normal(shape, np.float32)
        return ops.constant(weights / np.float32(3 * np.sqrt(np.prod(shape[:-1]))))

    def sometimes(self, chance=0.5):
        return self.rng.random() < chance

    def large_convolution(self, image, bias):
        """Winograd's, at times with holes in the image, so that some tiles are extreme."""
        if self.sometimes(0.3):
            image *= ops.relu(ops.sign(ops.narrow(image, -1, 0, 1)))
        before, after = ([self.rng.choice([1, 1, 2]) for _ in range(2)] for _ in range(2))
        filters = self.learned(3, 3, image.shape[-1], self.rng.choice([16, 40, 64]))
        return self.rounded(ops.relu(ops.conv(image + bias, filters, before=before, after=after)))

    def attention(self, queries, keys):
        def scaled(x):
            return x * self.rng.choice([0.125, 0.3, -0.2, 1.5]) if self.sometimes() else x

        scores = ops.matmul(scaled(queries), scaled(ops.move_axis(keys, -1, -2))) / 16
        rows, columns = ops.along(ops.iota(scores.shape[-2]), -2, 4), ops.iota(scores.shape[-1])
        if self.sometimes():
            scores += ops.cast(columns, dtypes.float32) * 0.25
        masked = self.rng.choice([None, -100, -np.inf])
        if masked is not None:
            causal = self.sometimes()
            scores = ops.where(columns < rows, *((scores, masked) if causal else (masked, scores)))
        weights = ops.softmax(scores)
        if masked == -np.inf:
            weights = ops.where(ops.is_nan(weights), 0, weights)
        return self.rounded(ops.matmul(weights, -keys))

    def quantized_product(self, x, bias):
        """The scales are powers of two, which keeps it exact."""

        def zero_point(dtype):
            middle = 128 if dtype == np.uint8 else 0
            return ops.constant(middle + self.rng.choice([0, 0, -3, 9]), dtype)

        x_zero, w_zero = (zero_point(self.rng.choice([np.uint8, np.int8])) for _ in range(2))
        x = ops.dequantize(ops.quantize(x + bias, 0.5, x_zero), 0.5, x_zero)
        channels, kind = x.shape[-1], self.rng.choice(["matmul", "conv", "depthwise", "transposed"])
        groups = channels if kind == "depthwise" else 1
        size = () if kind == "matmul" else (self.rng.randint(1, 3), self.rng.randint(1, 3))
        shape = (*size, channels // groups, groups * self.rng.choice([1, 3] if groups > 1 else [1, 5, 33]))
        codes = ops.quantize(self.weights(shape, np.float32) * 5, 1.0, w_zero)
        scale = ops.pow(2.0, self.weights(shape[-1] if self.sometimes() else (), np.float32))
        weights = ops.dequantize(codes, scale, w_zero)
        if kind == "matmul":
            return self.tamed(ops.matmul(x, weights) / 16)
        if kind == "transposed":
            return self.tamed(ops.conv_transpose(x, weights, strides=[2, 1], after=[-1, -1]) / 16)
        return self.tamed(ops.conv(x, weights, groups, before=[1, 2], after=[1, 0]) / 16)

    def narrow_weights(self, x, bias):
        shape, kind = (
            (x.shape[-1], self.rng.choice([512, 530])),
            self.rng.choice(["half", "bytes", "nibbles"]),
        )
        if kind == "half":
            half = self.rng.choice([dtypes.float16, dtypes.bfloat16])
            weights = ops.cast(ops.cast(self.learned(*shape), half), dtypes.float32)
        else:
            zero = 7 if kind == "nibbles" else 77
            codes = ops.cast(self.weights(shape, np.int32) * 3 + zero, dtypes.uint8)
            weights = ops.dequantize(codes, self.learned(1, shape[1]) / 32, zero)
        return self.rounded(ops.matmul(x, weights) + bias)

    def written_out_norm(self, x, gain):
        axis = self.rng.choice([-1, -1, -2])
        deviation = x - ops.mean(x, [axis], keepdims=True) if self.sometimes(0.7) else x
        squares = ops.pow(deviation, 2) if self.sometimes() else deviation * deviation
        root = ops.sqrt(ops.mean(squares, [axis if self.sometimes(0.8) else 0], keepdims=True) + 0.5)
        return self.rounded((deviation / root if self.sometimes() else deviation * (1 / root)) * gain)

    def channels_first_block(self, x, bias):
        channels = x.shape[1]

        def layer(x):
            padded = ops.pad(x, [0, 0, 1, 1], [0, 0, 1, 1], self.rng.choice([0, 0, 1]))
            groups = self.rng.choice([1, channels])
            filters = self.weights((3, 3, channels // groups, channels), np.float32)
            filters = self.computed(filters, x) if self.sometimes(0.3) else filters
            return self.tamed(
                bias - ops.move_axis(ops.conv(ops.move_axis(padded, 1, -1), filters, groups), -1, 1)
            )

        y = layer(x)
        return ops.concat([y, layer(y)], 1) if self.sometimes() else ops.relu(layer(y) - x)
