"""From a fused group to the launches of its kernel."""

from dataclasses import dataclass

from opkiln import ops
from opkiln.backends.common import costs
from opkiln.backends.common.arithmetic import convert
from opkiln.backends.common.contraction import Contraction
from opkiln.backends.common.nests import nests
from opkiln.backends.common.scheduling.buffers import Strided
from opkiln.backends.common.scheduling.stores import FormulaStore, Tensors
from opkiln.backends.gpu.chip import Chip
from opkiln.backends.gpu.kernels import attention, direct, elementwise, products, reductions, rows, scatter
from opkiln.backends.gpu.launch import Launch
from opkiln.backends.gpu.legalize import StoredAttention
from opkiln.graph import Dim, Node, dims


@dataclass(frozen=True)
class GpuKernels:
    """The scheduler's view of the kernels. They read any strides, so no tensor needs a copy first."""

    chip: Chip

    def is_anchor(self, node: Node) -> bool:
        anchors = Contraction | StoredAttention | ops.Pool | ops.Reduce | ops.Iota | rows.RowOp
        return isinstance(node.op, anchors) and all(convert.computes(x.dtype) for x in node.inputs)

    def takes_any_layout(self, anchor: Node | None) -> bool:
        return anchor is None or isinstance(anchor.op, Contraction)

    def launch(self, anchor: Node | None, store: FormulaStore, tensors: Tensors) -> list[Launch]:
        chip, shape = self.chip, store.result.shape
        if anchor is None or isinstance(anchor.op, ops.Iota):
            return [elementwise.launch_elementwise(chip, store, is_iota=anchor is not None)]
        x, *others = map(tensors.strided, anchor.inputs)
        match op := anchor.op:
            case Contraction():
                found = nests(op.product, x, others[0], shape)
                return [launch for nest in found for launch in products.launch_product(chip, store, op, nest)]
            case StoredAttention():
                return [attention.launch_attention(chip, store, op, x, *others)]
            case ops.Pool():
                (nest,) = nests(op, x, x, shape)
                return direct.launch_direct(chip, store, op, nest)
            case ops.Reduce():
                return reductions.launch_reduce(chip, store, op, x)
        assert isinstance(op, rows.RowOp)
        return [rows.launch_rows(chip, store, op, x)]

    def scatter(self, node: Node, result: Strided, indices: Strided, updates: Strided) -> Launch:
        assert isinstance(node.op, ops.Scatter)
        return scatter.launch_scatter(self.chip, node.op, result, indices, updates, node.source)

    def flops(self, node: Node) -> Dim:
        if isinstance(node.op, StoredAttention):
            (count, depth), shape = node.inputs[1].shape[-2:], node.output.shape
            return 2 * dims.product(shape[:-1]) * count * (depth + shape[-1])
        return node.op.flops(*node.inputs) if isinstance(node.op, Contraction) else costs.flops(node)
