"""Loop nests computed term by term, off the tensor cores: pools, and products that `tl.dot` does not suit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from opkiln import ops
from opkiln.backends.common.arithmetic import convert
from opkiln.backends.common.contraction import Contraction
from opkiln.backends.common.nests import Nest, NestLoop, Role, distance, extents, summed_loops
from opkiln.backends.common.scheduling.stores import FormulaStore
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels.reductions import launch_reduction
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.source import Block
from opkiln.backends.gpu.tiles import Tile, all_of
from opkiln.ops.linear import sum_type
from opkiln.ops.reduction import identity


def load_left(tile: Tile, nest: Nest, loops: Sequence[NestLoop], padding: float = 0) -> Block:
    """A tile of the left operand, whose axes count through these loops. Beyond its edges it is `padding`."""
    writer = tile.writer
    in_range = []
    for number, edge in enumerate(nest.edges):
        steps = tuple(loop.slide.step if loop.slide and loop.slide.axis == number else 0 for loop in loops)
        moved, _ = tile.locate(steps)
        coordinate = moved + writer.dim(edge.start)
        writer.index_bounds += [step * loop.extent for step, loop in zip(steps, loops, strict=True)]
        in_range.append((coordinate >= 0) & (coordinate < writer.dim(edge.length)))
    inside = all_of(in_range)
    block = tile.load(replace(nest.left, strides=tuple(loop.left for loop in loops)), inside)
    return block if inside is None or padding == 0 else inside.select(block, padding)


def load_right(tile: Tile, nest: Nest, loops: Sequence[NestLoop]) -> Block:
    return tile.load(replace(nest.right, strides=tuple(loop.right for loop in loops)))


def launch_direct(chip: Chip, store: FormulaStore, op: Contraction | ops.Pool, nest: Nest) -> list[Launch]:
    kept = [loop for loop in nest.loops if loop.role is not Role.SUM]
    kept.sort(key=lambda loop: -distance(loop.left))
    summed = summed_loops(nest)
    loops, terms = kept + summed, extents(summed)
    store = store.viewed(partial(nest.along, kept))
    terms_are_dense = bool(summed) and min(loops, key=lambda loop: distance(loop.left)).role is Role.SUM

    if isinstance(op, ops.Pool):
        load = partial(load_left, nest=nest, loops=loops, padding=identity(op.function, nest.left.dtype))
        return launch_reduction(
            "pool", chip, store, op.function, nest.left.dtype, terms, load, terms_are_dense
        )

    dtype = sum_type(nest.left.dtype)
    left_rounding, right_rounding = op.round_to

    def product(tile: Tile) -> Block:
        left = convert.as_factor(load_left(tile, nest, loops), left_rounding, chip).to(dtype)
        right = convert.as_factor(load_right(tile, nest, loops), right_rounding, chip).to(dtype)
        return left * right

    return launch_reduction("direct", chip, store, "add", dtype, terms, product, terms_are_dense)
