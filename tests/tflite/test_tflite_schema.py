"""Every field of LiteRT's schema is read, refused by name, or known to leave results alone."""

import re
from importlib.metadata import version
from pathlib import Path

import flatbuffers
import numpy as np
import pytest

import opkiln
from opkiln.frontends import tflite as front_end
from opkiln.frontends.tflite.registry import OPERATORS
from opkiln.frontends.tflite.schema import OPERATOR_NAMES, TYPE_NAMES
from tflite_files import Graph, Spec, check, fed, schema, serialize, single, table

X = np.array([[2, 3, -1, 4]], np.float32)

# The fields of each table, other than an operator's options, as of LiteRT 2.4.
READ = {
    "Model": "version operatorCodes subgraphs description buffers metadata signatureDefs",
    "OperatorCode": "deprecatedBuiltinCode customCode builtinCode",
    "SubGraph": "tensors inputs outputs operators name",
    "Operator": "opcodeIndex inputs outputs builtinOptionsType builtinOptions builtinOptions2Type "
    "builtinOptions2 customOptions intermediates largeCustomOptionsOffset largeCustomOptionsSize",
    "Tensor": "shape type buffer name quantization isVariable sparsity shapeSignature",
    "Buffer": "data offset size",
    "QuantizationParameters": "scale zeroPoint detailsType details quantizedDimension",
    "BlockwiseQuantization": "scales zeroPoints blockSize",
    "SparsityParameters": "traversalOrder blockMap dimMetadata",
    "DimensionMetadata": "format denseSize arraySegmentsType arraySegments arrayIndicesType arrayIndices",
    "SignatureDef": "inputs outputs signatureKey subgraphIndex",
    "TensorMap": "name tensorIndex",
}
REFUSED = {"Tensor": "externalBuffer", "BlockwiseQuantization": "blockShape"}
WITHOUT_EFFECT = {
    "Model": "metadataBuffer externalBufferGroups externalBuffers",  # only a refused tensor uses the last two
    "OperatorCode": "version",
    "SubGraph": "debugMetadataIndex",
    "Operator": "customOptionsFormat mutatingVariableInputs debugMetadataIndex",
    "Tensor": "hasRank variantTensors",
    "QuantizationParameters": "min max",
}
OPTIONS_WITHOUT_EFFECT = {
    # The operands and the results' tensors say the same.
    *("depth_multiplier", "num_splits", "values_count", "num", "in_data_type", "out_data_type"),
    *("output_type", "out_type", "idx_out_type", "key_dtype", "value_dtype", "quantized_bias_type"),
    # These choose among kernels, or promise something of the operands.
    *("pot_scale_int16", "validate_indices", "indices_are_sorted", "unique_indices"),
    # A composite runs its decomposition, and an initialiser is found by the suffix of its option.
    *("name", "composite_attributes", "composite_attributes_format", "version", "init_subgraph_index"),
}
UNSUPPORTED_OPERATORS_OPTIONS = re.compile(
    r"(Stablehlo(?!Gather|Scatter|Pad)\w+|ConcatEmbeddings|Call|SkipGram|EmbeddingLookupSparse|ReduceWindow)Options"
)


def fields_of(name):
    return set(vars(getattr(schema, f"{name}T")()))


def members(enumeration):
    return {number: name for name, number in vars(enumeration).items() if name[0].isupper()}


def skip_if_newer(unknown):
    """A later LiteRT may add anything. That is for a developer to look into, but breaks nothing."""
    installed = version("ai-edge-litert")
    release = tuple(map(int, installed.split(".")[:2]))
    if unknown and release > (2, 4):
        pytest.skip(f"LiteRT {installed} has more to classify: {sorted(unknown)}")


@pytest.mark.parametrize("name", READ)
def test_every_field_is_classified(name):
    known = " ".join(group.get(name, "") for group in (READ, REFUSED, WITHOUT_EFFECT)).split()
    unknown = fields_of(name) - set(known)
    skip_if_newer(unknown)
    assert not unknown


def test_every_option_is_named_in_the_front_end():
    sources = [path.read_text() for path in Path(front_end.__file__).parent.rglob("*.py")]
    known = set(re.findall(r"\w+", " ".join(sources))) | OPTIONS_WITHOUT_EFFECT
    known |= {f"stride_{axis}" for axis in "dhw"} | {f"dilation_{axis}_factor" for axis in "dhw"}
    tables = {*members(schema.BuiltinOptions).values(), *members(schema.BuiltinOptions2).values()} - {"NONE"}
    unknown = {
        f"{name}.{field}"
        for name in tables
        if not UNSUPPORTED_OPERATORS_OPTIONS.fullmatch(name)
        for field in fields_of(name)
        if re.sub("(?=[A-Z])", "_", field).lower() not in known
    }
    skip_if_newer(unknown)
    assert not unknown


def test_every_type_and_operator_has_its_name():
    unknown = members(schema.TensorType).items() - TYPE_NAMES.items()
    unknown |= members(schema.BuiltinOperator).items() - OPERATOR_NAMES.items()
    skip_if_newer(unknown)
    assert not unknown


def repacked(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@pytest.mark.parametrize("left_out", ["deprecatedBuiltinCode", "builtinCode"])
def test_either_field_may_hold_an_operator_code(left_out):
    graph = single("MUL", [fed(X), X + 1])
    model = schema.ModelT.InitFromPackedBuf(serialize(graph))
    setattr(model.operatorCodes[0], left_out, 0)
    check(repacked(model), graph.feeds)


def test_every_operator_is_known_by_builtin_code_alone():
    graph = Graph()
    names = [name for name in OPERATORS if not name.startswith("CUSTOM")]
    for name in names:
        graph.outputs = graph.add(name, [])
    model = schema.ModelT.InitFromPackedBuf(serialize(graph))
    for code in model.operatorCodes:
        code.deprecatedBuiltinCode = 0
    assert set(opkiln.frontends.describe(repacked(model)).operators) == set(names)


def dense(weights=X, **options):
    return single("FULLY_CONNECTED", [fed(X), weights, None], FullyConnected=options)


def with_details(kind, **fields):
    graph = Graph()
    details = table(kind, scales=graph.tensor(np.float16([[1, 2]])), zeroPoints=-1, blockSize=2, **fields)
    code = getattr(schema.QuantizationDetails, kind)
    quantization = table("QuantizationParameters", detailsType=code, details=details)
    weights = Spec(X.astype(np.int8), fields={"quantization": quantization})
    graph.outputs = graph.add("DEQUANTIZE", [weights])
    return graph


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: dense(quantSpec=[1, 2]), "FULLY_CONNECTED with quant_spec"),
        (lambda: dense(Spec(fields={"shape": [1, 4], "externalBuffer": 1})), "external_buffer"),
        (lambda: dense(Spec(X, fields={"externalBuffer": 1 << 31})), "external_buffer"),
        (lambda: with_details("BlockwiseQuantization", blockShape=[2, 1]), "block_shape"),
        (lambda: with_details("MultiAxisQuantization", quantizedDimensions=[0, 1]), "MultiAxisQuantization"),
    ],
)
def test_what_we_do_not_read_is_refused_by_name(make, name):
    with pytest.raises(opkiln.UnsupportedError, match=name):
        opkiln.InferenceSession(serialize(make()))


def test_new_fields_that_say_nothing_new_are_accepted():
    graph = dense(quantSpec=[])
    check(serialize(graph), graph.feeds)
    model = serialize(with_details("BlockwiseQuantization", blockShape=[1, 2]))
    assert opkiln.InferenceSession(model).run(None, {})[0].tolist() == [[2, 3, -2, 8]]


def test_an_option_of_a_future_schema_is_refused():
    graph = single("MUL", [fed(X), X], Add={"potScaleInt16": False})
    # As MulOptions, that table has one field too many.
    graph.operators[0][1].builtinOptionsType = schema.BuiltinOptions.MulOptions
    with pytest.raises(opkiln.UnsupportedError, match="MUL with unknown field 1 of MulOptions"):
        opkiln.InferenceSession(serialize(graph))


def test_fake_quant_over_a_narrow_range():
    """LiteRT refuses it. Three bits have seven levels then, here the whole numbers from -3 to 3."""
    options = {"min": -3.0, "max": 3.0, "numBits": 3, "narrowRange": True}
    graph = single("FAKE_QUANT", [fed(np.float32([-5, -1.4, 0.2, 2.6]))], FakeQuant=options)
    assert opkiln.InferenceSession(serialize(graph)).run(None, graph.feeds)[0].tolist() == [-3, -1, 0, 3]


def test_l2_normalization_applies_its_activation():
    graph = single("L2_NORMALIZATION", [fed(np.float32([[3, -4]]))], L2Norm={"fusedActivationFunction": 1})
    np.testing.assert_allclose(
        opkiln.InferenceSession(serialize(graph)).run(None, graph.feeds)[0], [[0.6, 0]]
    )
