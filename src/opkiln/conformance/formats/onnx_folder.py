"""ONNX test folders: a model beside `test_data_set_N` folders of `input_N.pb` and `output_N.pb`."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from opkiln.conformance.cases import Case, DataSet, Tolerance
from opkiln.conformance.files import read_text, reading
from opkiln.errors import InputError

DATA_SETS = "test_data_set*"


def onnx_tolerance(rtol: float = 1e-3, atol: float = 1e-7) -> Tolerance:
    """The rule of the standard's own runner, which allows bfloat16 two units in the last place."""
    return Tolerance(float(atol), float(rtol), least_relative={"bfloat16": 2**-6})


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def recognises(path: Path) -> bool:
    return path.is_dir() and any(child.is_dir() for child in path.glob(DATA_SETS))


def read(folder: Path, name: str) -> list[Case]:
    model = _model_file(folder)
    with reading(model):
        graph = onnx.load(model, load_external_data=False).graph
    data_sets = [_data_set(path, graph) for path in _in_order(folder.glob(DATA_SETS)) if path.is_dir()]
    return [Case(name, model, data_sets, _tolerance(folder / "data.json"))]


def _model_file(folder: Path) -> Path:
    models = list(folder.glob("model.onnx")) or list(folder.glob("[!.]*.onnx"))
    if len(models) != 1:
        raise InputError(f"{folder}: expected one .onnx file beside the data sets, not {len(models)}")
    return models[0]


def _tolerance(path: Path) -> Tolerance:
    if not path.exists():
        return onnx_tolerance()
    text = read_text(path)
    with reading(path):
        settings = {key: value for key, value in json.loads(text).items() if key in ("rtol", "atol")}
        return onnx_tolerance(**settings)


def _data_set(folder: Path, graph: onnx.GraphProto) -> DataSet:
    required = required_inputs(graph)
    inputs = [*required, *(value for value in graph.input if value not in required)]
    data = DataSet(_values(folder, "input", inputs), _values(folder, "output", graph.output))
    if not data.expected:
        raise InputError(f"{folder}: there is no output_0.pb, so nothing would be checked")
    return data


def _values(folder: Path, role: str, declared: Sequence[onnx.ValueInfoProto]) -> dict[str, Any]:
    """Files go by the names stored in them if the model has all of those, and otherwise by their numbers."""
    by_number, by_name = {}, {}
    for path in _in_order(folder.glob(f"{role}_*.pb")):
        with reading(path):
            number = int(path.stem.removeprefix(f"{role}_"))
            if number >= len(declared):
                raise InputError(f"the model has no {role} number {number}")
            name, value = _read_value(path, declared[number].type)
        by_number[declared[number].name] = value
        by_name[name] = value
    named = len(by_name) == len(by_number) and by_name.keys() <= {value.name for value in declared}
    return by_name if named else by_number


def _read_value(path: Path, declared: onnx.TypeProto) -> tuple[str, Any]:
    """The file does not say what kind of value it holds, so the model's declaration must."""
    data = path.read_bytes()
    match declared.WhichOneof("value"):
        case "sequence_type":
            sequence = onnx.SequenceProto.FromString(data)
            return sequence.name, _plain_keys(numpy_helper.to_list(sequence))
        case "optional_type":
            optional = onnx.OptionalProto.FromString(data)
            return optional.name, _plain_keys(numpy_helper.to_optional(optional))
        case "map_type":
            mapping = onnx.MapProto.FromString(data)
            return mapping.name, _plain_keys(numpy_helper.to_dict(mapping))
    tensor = onnx.TensorProto.FromString(data)
    return tensor.name, numpy_helper.to_array(tensor, str(path.parent))


def _plain_keys(value: Any) -> Any:
    """Runtimes key a map by `str`, where the file has bytes."""
    if isinstance(value, list):
        return [_plain_keys(member) for member in value]
    if isinstance(value, dict):
        return {key.decode() if isinstance(key, bytes) else key: member for key, member in value.items()}
    return value


def _in_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)])
