"""From a fused group to the launch of its kernel."""

from dataclasses import replace
from typing import Protocol

from opkiln import ops
from opkiln.backends import costs
from opkiln.backends.buffers import Strided, coalesce
from opkiln.backends.contraction import Contraction, nests
from opkiln.backends.cpu.attention import LaidOutAttention
from opkiln.backends.cpu.channelwise import Channelwise
from opkiln.backends.cpu.codegen import convert
from opkiln.backends.cpu.kernels import (
    attention,
    depthwise,
    direct,
    elementwise,
    gemm,
    pool,
    reduce,
    rows,
    tiled,
    winograd,
)
from opkiln.backends.cpu.kernels.formula import Apply, Gather, Given, Literal, Load, Term
from opkiln.backends.cpu.kernels.sink import Store
from opkiln.backends.cpu.packed import PackedConv, PackedMatMul
from opkiln.backends.cpu.steps import Launch
from opkiln.backends.cpu.target import Target
from opkiln.backends.cpu.winograd import WinogradConv
from opkiln.graph import Dim, Node, Shape, Value, dims
from opkiln.ops.indexing import OUT_OF_RANGE
from opkiln.ops.scalar_math import DIVISION_BY_ZERO
from opkiln.passes.fusion import Group

_ANCHORS = (
    *(Contraction, PackedMatMul, PackedConv, Channelwise, WinogradConv, LaidOutAttention),
    *(ops.Pool, ops.Softmax, ops.Normalize, ops.Reduce, ops.ArgReduce, ops.Accumulate, ops.Iota),
)


class Tensors(Protocol):
    """Where values are. The last two copy a value that is not laid out as asked."""

    def strided(self, value: Value) -> Strided: ...
    def with_dense_rows(self, value: Value) -> Strided: ...
    def dense(self, value: Value) -> Strided: ...


def is_anchor(node: Node) -> bool:
    """Whether the node has a kernel of its own, into whose store a formula can be fused."""
    return isinstance(node.op, _ANCHORS) and all(convert.computes(x.dtype) for x in node.inputs)


def launch_group(
    group: Group, result: Strided, tensors: Tensors, target: Target, threads: int
) -> list[Launch]:
    store = _FormulaBuilder(Store((), [], result, target, threads), tensors).build(group)
    if group.anchor is None:
        launches = [elementwise.launch_elementwise(store)]
    elif isinstance(op := group.anchor.op, Contraction):
        left, right = map(tensors.strided, group.anchor.inputs)
        launch_nest = direct.launch_direct if op.direct else tiled.launch_tiled
        launches = [launch_nest(store, op, nest) for nest in nests(op.product, left, right, result.shape)]
    else:
        launches = [_launch_anchor(group.anchor, store, tensors)]
    inner = {node.output for node in group.nodes[:-1]}
    touched = {x: None for node in group.nodes for x in costs.touched(node) if x not in inner}
    for launch in launches:
        names = [launch.kernel.name if node is group.anchor else node.op.name for node in group.nodes]
        launch.nodes, launch.label = group.nodes, " + ".join(dict.fromkeys(names))
        launch.flops = dims.total(map(_flops, group.nodes)) // len(launches)
        launch.bytes = dims.total(x.size * x.dtype.itemsize for x in touched) // len(launches)
    return launches


def launch_copy(source: Strided, result: Strided, target: Target) -> Launch:
    store = Store((Load(source.dtype, 0),), [source.stretched(result.shape)], result, target)
    return replace(
        elementwise.launch_elementwise(store),
        label="copy",
        bytes=2 * dims.product(result.shape) * result.dtype.itemsize,
    )


def _flops(node: Node) -> Dim:
    match op := node.op:
        case Contraction():
            return op.flops(*node.inputs)
        case PackedMatMul():
            return 2 * node.output.size * node.inputs[0].shape[-1]
        case PackedConv():
            return 2 * node.output.size * dims.product(op.size) * (node.inputs[0].shape[-1] // op.groups)
        case WinogradConv():  # as many as the direct form would take
            return 18 * node.output.size * node.inputs[0].shape[-1]
        case LaidOutAttention():
            count, depth = node.inputs[1].shape[-2:]
            return 2 * dims.product(node.output.shape[:-1]) * count * (depth + op.columns)
        case Channelwise():
            return (1 + (op.function == "conv")) * node.output.size * dims.product(op.size)
    return costs.flops(node)


def _launch_anchor(node: Node, store: Store, tensors: Tensors) -> Launch:
    match op := node.op:
        case ops.Iota():
            return elementwise.launch_iota(store)
        case PackedMatMul():
            return gemm.launch_matmul(
                store, op, tensors.with_dense_rows(node.inputs[0]), tensors.dense(node.inputs[1])
            )
        case PackedConv():
            return gemm.launch_conv(
                store, op, tensors.with_dense_rows(node.inputs[0]), *map(tensors.dense, node.inputs[1:])
            )
        case Channelwise():
            return depthwise.launch_depthwise(store, op, *map(tensors.dense, node.inputs))
        case WinogradConv():
            return winograd.launch_winograd(store, op, *map(tensors.with_dense_rows, node.inputs))
        case LaidOutAttention():
            return attention.launch_attention(store, op.attention, *map(tensors.with_dense_rows, node.inputs))
        case ops.Pool():
            return pool.launch_pool(store, op, tensors.with_dense_rows(node.inputs[0]))
        case ops.Softmax():
            return rows.launch_softmax(store, op, tensors.with_dense_rows(node.inputs[0]))
        case ops.Normalize():
            return rows.launch_normalize(store, op, tensors.with_dense_rows(node.inputs[0]))
        case ops.ArgReduce():
            return reduce.launch_arg_reduce(store, op, tensors.strided(node.inputs[0]))
        case ops.Accumulate():
            return reduce.launch_accumulate(store, op, tensors.strided(node.inputs[0]))
        case ops.Reduce():
            return _launch_reduce(store, op, node.inputs[0], tensors)
    raise AssertionError(op)


def _launch_reduce(store: Store, op: ops.Reduce, value: Value, tensors: Tensors) -> Launch:
    reduced = slice(op.axes[0], op.axes[-1] + 1)
    x = tensors.strided(value)
    if len(coalesce(x.shape[reduced], [x.strides[reduced]])[0]) > 1:
        x = tensors.dense(value)
    lengths, (steps,) = coalesce(x.shape[reduced], [x.strides[reduced]])
    firsts = replace(x, shape=store.result.shape).stretched(store.result.shape)
    return reduce.launch_reduce(store, op.function, firsts, dims.product(lengths), steps[0] if steps else 1)


class _FormulaBuilder:
    def __init__(self, store: Store, tensors: Tensors) -> None:
        self.store = store
        self.tensors = tensors
        self.positions: dict[Value, int] = {}

    def build(self, group: Group) -> Store:
        for node in group.nodes:
            dtype = node.output.dtype
            if node is group.anchor:
                position = self.add(Given(dtype))
            elif isinstance(node.op, ops.Take):
                position = self.gather(node, node.op.axis)
            else:
                assert isinstance(node.op, ops.Pointwise)
                message = node.op.message if isinstance(node.op, ops.Require) else DIVISION_BY_ZERO
                position = self.add(
                    Apply(dtype, node.op, tuple(map(self.operand, node.inputs))), message, node.source
                )
            self.positions[node.output] = position
        return self.store

    def add(self, term: Term, fault: str = "", source: str | None = None) -> int:
        self.store.formula += (term,)
        self.store.faults.append((fault, source))
        return len(self.store.formula) - 1

    def tensor(self, x: Strided, strides: Shape) -> int:
        self.store.operands.append(replace(x, shape=self.store.result.shape, strides=strides))
        return len(self.store.operands) - 1

    def operand(self, value: Value) -> int:
        if value not in self.positions:
            number = ops.known_scalar(value) if convert.computes(value.dtype) else None
            # Other numbers are arguments, so that layers that differ only in them share a kernel.
            if number in (-1, 0, 0.5, 1, 2) and str(number) != "-0.0":
                self.positions[value] = self.add(Literal(value.dtype, number))
            else:
                x = self.tensors.strided(value).stretched(self.store.result.shape)
                self.positions[value] = self.add(Load(value.dtype, self.tensor(x, x.strides)))
        return self.positions[value]

    def gather(self, node: Node, axis: int) -> int:
        data, indices = node.inputs
        x = self.tensors.strided(data)
        if data.rank == 1:
            index = self.operand(indices)
        else:
            where = self.tensors.strided(indices)
            strides = (0,) * axis + where.strides + (0,) * (data.rank - 1 - axis)
            index = self.add(Load(indices.dtype, self.tensor(where, strides)))
        tensor = self.tensor(x, x.strides[:axis] + (0,) * indices.rank + x.strides[axis + 1 :])
        length = data.shape[axis]
        self.store.gathers.append((length, x.strides[axis]))
        message = OUT_OF_RANGE + (f" for an axis of length {length}" if isinstance(length, int) else "")
        return self.add(Gather(data.dtype, tensor, index), message, node.source)
