"""What is known about an operator without running it. It decides whether expected values carry over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
from onnx import AttributeProto

from opkiln.conformance.variants.draft import Draft, Tensors, type_name

Formal = onnx.defs.OpSchema.FormalParameter


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SELECTING = names("""
    Abs CenterCropPad Clip Compress Concat DepthToSpace Expand Flatten Gather GatherElements GatherND
    GlobalMaxPool Identity Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Slice
    SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where
""")
"""Each result is an input value, its negation or zero. Rounding before or after comes to the same."""
ORDERING = names("ArgMax ArgMin Equal Greater GreaterOrEqual Hardmax Less LessOrEqual TopK Unique")
"""They depend only on how their inputs compare."""
EXACT_ON_INTEGERS = (
    SELECTING
    | ORDERING
    | names("""
    Add CumSum Einsum MatMul Mul NonZero PRelu ReduceL1 ReduceProd ReduceSum ReduceSumSquare Scatter
    ScatterElements ScatterND Sign Sub
""")
)
"""They neither divide nor round, so whole numbers give the same result in every type that holds them."""
PRODUCTS = names("Conv ConvTranspose Gemm MatMul")
"""They take data, weights and perhaps a bias."""
TYPE_DEPENDENT = names("""
    Bernoulli BitCast CastLike DequantizeLinear Dropout DynamicQuantizeLinear Multinomial QLinearConv
    QLinearMatMul QuantizeLinear RandomNormalLike RandomUniformLike Range
""")
"""Their results are random, or are defined by the bits or the rounding of the type."""
TYPED_ATTRIBUTES = (AttributeProto.GRAPH, AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)


@dataclass(frozen=True)
class SoleNode:
    """The only node of a case.

    Its *data* is the input whose type a variant changes. `inputs` and `outputs` are the tensors that must
    change with it, because the schema gives them the same type variable.
    """

    node: onnx.NodeProto
    types: frozenset[str]
    """What the schema allows for that variable."""
    inputs: Tensors
    outputs: Tensors
    other_outputs: Tensors
    """Such as indices and truth values, which any change of an input can flip."""

    @classmethod
    def of(cls, draft: Draft, *dtypes: type) -> Self | None:
        """Takes the first input that has one of these types, and could have another, as the data."""
        if len(draft.nodes) != 1:
            return None
        node, given = draft.nodes[0], draft.inputs
        if node.domain or node.op_type in TYPE_DEPENDENT or not onnx.defs.has(node.op_type, draft.opset):
            return None
        if any(attribute.type in TYPED_ATTRIBUTES for attribute in node.attribute):
            return None
        schema = onnx.defs.get_schema(node.op_type, draft.opset)
        inputs, outputs = _formals(node.input, schema.inputs), _formals(node.output, schema.outputs)
        if not inputs.keys() <= given.keys() or not draft.expected.keys() <= outputs.keys():
            return None
        candidates = [
            formal for name, formal in inputs.items() if given[name].dtype in dtypes and len(formal.types) > 1
        ]
        if not candidates:
            return None
        data = candidates[0]
        alike = {name for name, formal in (inputs | outputs).items() if formal.type_str == data.type_str}
        return cls(
            node,
            frozenset(data.types),
            {name: given[name] for name in inputs if name in alike},
            {name: value for name, value in draft.expected.items() if name in alike},
            {name: value for name, value in draft.expected.items() if name not in alike},
        )

    def allows(self, dtype: type) -> bool:
        """Whether the data may have this type."""
        # A float output under another type variable may still follow the data's type. No schema says when.
        has_other_floats = any(value.dtype.kind == "f" for value in self.other_outputs.values())
        return type_name(np.dtype(dtype)) in self.types and not has_other_floats

    @property
    def float_attributes(self) -> list[float]:
        return [attribute.f for attribute in self.node.attribute if attribute.type == AttributeProto.FLOAT]


def _formals(arguments: Sequence[str], formals: Sequence[Formal]) -> dict[str, Formal]:
    """The schema's parameter for each argument. The last parameter takes all the remaining arguments."""
    return {
        name: formals[min(place, len(formals) - 1)]
        for place, name in enumerate(arguments)
        if name and formals
    }
