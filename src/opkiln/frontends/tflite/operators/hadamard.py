"""The rotation by which `ai-edge-quantizer` spreads outliers before a product with narrow weights."""

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.tflite.custom_options import FlexOptions
from opkiln.frontends.tflite.registry import operator
from opkiln.frontends.tflite.scope import OperationContext
from opkiln.graph import Value, current, dims
from opkiln.ops.checks import misfit, require_float, spell

_LARGEST_FACTOR = 64


@operator("CUSTOM:aeq.hadamard_rotation")
def hadamard_rotation(x: Value, *, context: OperationContext) -> Value:
    """The Walsh-Hadamard transform of each run of `hadamard_size` elements along the last axis.

    As in LiteRT, the option `random_binary_vector` has no effect. The quantizer fills it with ones.
    """
    require_float(x, "a Hadamard rotation")
    size = FlexOptions(context.custom_options).count("hadamard_size")
    if size.bit_count() != 1:
        raise ModelError(f"option 'hadamard_size' must be a power of 2, not {size}")
    if not x.rank or not current().guards.equal(x.shape[-1] % size, 0):
        raise misfit(f"the rows of {spell(x.shape)} do not divide into runs of {size}", *x.shape)

    # A large Hadamard matrix is a Kronecker product of small ones. Each step multiplies by one of them
    # along the innermost axis and makes that axis the outermost, so the last step restores the order.
    run_count = dims.product(x.shape[:-1]) * (x.shape[-1] // size)
    runs, remaining = x, size
    while remaining > 1:
        factor = min(remaining, _LARGEST_FACTOR)
        runs = ops.relabel(runs, (run_count, size // factor, factor))
        runs = ops.matmul(runs, ops.constant(_hadamard_matrix(factor), x.dtype))
        runs = ops.transpose(runs, (0, 2, 1))
        remaining //= factor
    return ops.relabel(runs, x.shape) * size**-0.5


def _hadamard_matrix(size: int) -> np.ndarray:
    """Sylvester's construction."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix
