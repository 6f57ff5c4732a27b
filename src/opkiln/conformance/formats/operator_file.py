"""ONNX Runtime Web's `.jsonc` operator files: a list of tests, each one operator with a list of cases."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from opkiln.conformance.cases import Case, DataSet, Tolerance
from opkiln.conformance.files import read_jsonc, reading
from opkiln.errors import InputError
from opkiln.graph import dtypes

TOLERANCE = Tolerance(absolute=1e-3, relative=1e-5, additive=False)
DEFAULT_OPSET = 21
LEAST_IR_VERSION = 10  # the first with 4-bit types
ATTRIBUTE_ELEMENTS: dict[str, Callable[[Any], Any]] = {"int": int, "float": float, "string": str}
ELEMENT_TYPES = {
    dtypes.name(helper.tensor_dtype_to_np_dtype(code)): code for code in helper.get_all_tensor_dtypes()
}

Json = dict[str, Any]


def recognises(path: Path) -> bool:
    return path.suffix.lower() == ".jsonc" and path.is_file()


def read(path: Path, name: str) -> list[Case]:
    """Cases are named `file/test/case`."""
    tests = read_jsonc(path)
    file_name = name.removesuffix(path.suffix)
    cases = []
    with reading(path):
        for test_place, test_name, test in _named(tests, "test"):
            with reading(test_place):
                for case_place, case_name, case in _named(test["cases"], "case"):
                    with reading(case_place):
                        cases.append(_case(f"{file_name}/{test_name}/{case_name}", test, case))
    return cases


def _named(items: Any, kind: str) -> Iterator[tuple[str, str, Json]]:
    """Each item's place, name and content. Names repeat in real files, so repeats get a number."""
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"expected a list of {kind}s")
    taken = set()
    for index, item in enumerate(items):
        title = str(item.get("name", ""))
        name = stem = re.sub(r"[^\w.-]+", "_", title).strip("_") or kind
        repeat = 1
        while name in taken:
            repeat += 1
            name = f"{stem}~{repeat}"
        taken.add(name)
        yield f"{kind} {index} ({title!r})", name, item


def _case(name: str, test: Json, case: Json) -> Case:
    inputs, outputs = _tensors(case["inputs"], "input"), _tensors(case["outputs"], "output")
    data = DataSet(_present(inputs), _present(outputs))
    if not data.expected:
        raise InputError("there is no output, so nothing would be checked")
    return Case(name, _model(test, inputs, outputs).SerializeToString(), [data], TOLERANCE)


def _present(tensors: dict[str, np.ndarray | None]) -> dict[str, np.ndarray]:
    return {name: array for name, array in tensors.items() if array is not None}


def _tensors(items: list[Json], role: str) -> dict[str, np.ndarray | None]:
    tensors = {}
    for index, item in enumerate(items):
        with reading(f"{role} {index}"):
            tensors[f"{role}_{index}"] = None if item["data"] is None else _tensor(item)
    return tensors


def _tensor(item: Json) -> np.ndarray:
    data, dims = item["data"], item["dims"]
    if item["type"] not in ELEMENT_TYPES:
        raise InputError(f"there is no element type {item['type']!r}")
    if len(data) != math.prod(dims):
        raise InputError(f"{len(data)} values do not fill the shape {dims}")
    dtype = helper.tensor_dtype_to_np_dtype(ELEMENT_TYPES[item["type"]])
    for index, value in enumerate(data):
        if not _fits(value, dtype):
            raise InputError(f"value {index} is {value!r}, which is not of type {item['type']}")
    if dtypes.is_integer(dtype):
        # As in a JavaScript typed array, a value out of range wraps.
        return np.array([int(value) % 2**64 for value in data], np.uint64).astype(dtype).reshape(dims)
    return np.array(data, dtype).reshape(dims)


def _fits(value: Any, dtype: np.dtype) -> bool:
    if dtype == dtypes.string:
        return isinstance(value, str)
    return isinstance(value, int | float) and (value % 1 == 0 or not dtypes.is_integer(dtype))


def _model(
    test: Json, inputs: dict[str, np.ndarray | None], outputs: dict[str, np.ndarray | None]
) -> onnx.ModelProto:
    opset = {"domain": "", "version": DEFAULT_OPSET} | test.get("opset", {})
    node = helper.make_node(
        test["operator"], _node_arguments(inputs), _node_arguments(outputs), domain=opset["domain"]
    )
    node.attribute.extend(map(_attribute, test.get("attributes", ())))
    shapes = test.get("inputShapeDefinitions", "none")
    declared_inputs = [
        _declare(name, array, _declared_shape(shapes, index, array.shape))
        for index, (name, array) in enumerate(inputs.items())
        if array is not None
    ]
    declared_outputs = [_declare(name, array, None) for name, array in _present(outputs).items()]
    versions = {"": DEFAULT_OPSET, opset["domain"]: opset["version"]}
    imports = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return helper.make_model(
        helper.make_graph([node], test["operator"], declared_inputs, declared_outputs),
        opset_imports=imports,
        ir_version=max(LEAST_IR_VERSION, helper.find_min_ir_version_for(imports, ignore_unknown=True)),
    )


def _node_arguments(tensors: dict[str, np.ndarray | None]) -> list[str]:
    """ONNX marks an omitted input or output with an empty name."""
    return ["" if array is None else name for name, array in tensors.items()]


def _declare(name: str, array: np.ndarray, shape: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def _declared_shape(definitions: Any, index: int, actual: tuple[int, ...]) -> Any:
    match definitions:
        case "none":
            return None
        case "rankOnly":
            return [f"input_{index}_dim_{axis}" for axis in range(len(actual))]
        case "static":
            return actual
        case list() if index < len(definitions):
            return definitions[index]
    raise InputError("inputShapeDefinitions must be none, rankOnly, static, or a shape for each input")


def _attribute(item: Json) -> onnx.AttributeProto:
    with reading(f"attribute {item.get('name')!r}"):
        kind = item["type"]
        convert = ATTRIBUTE_ELEMENTS.get(kind.removesuffix("s"))
        if convert is None:
            raise InputError(f"there is no attribute type {kind!r}")
        value = list(map(convert, item["data"])) if kind.endswith("s") else convert(item["data"])
        attribute_type = onnx.AttributeProto.AttributeType.Value(kind.upper())
        return helper.make_attribute(item["name"], value, attr_type=attribute_type)
