"""Model formats. Each has one table that lowers its operators to primitives."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opkiln.errors import InputError, ModelError
from opkiln.frontends.model import Model, ModelSummary
from opkiln.system.imports import importing

if TYPE_CHECKING:
    from opkiln.frontends.onnx.model import OnnxModel
    from opkiln.frontends.tflite.model import TfliteModel


def load(source: Any) -> Model:
    """A model from a path, from bytes, from an `onnx.ModelProto` or from an `opkiln.nnapi.Model`."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if "\0" in str(path):
            raise ModelError(f"cannot read {str(path)!r}: a path cannot hold a null character")
        try:
            return _from_file(path)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
        return _tflite().from_bytes(data) if _is_tflite(data) else _onnx().from_bytes(data)
    if type(source).__name__ == "ModelProto":
        return _onnx()(source)
    from opkiln.frontends.nnapi import builder

    if isinstance(source, builder.Model):
        return source.finish()
    given = type(source).__name__
    raise InputError(f"a model is a path, bytes, an onnx.ModelProto or an opkiln.nnapi.Model, not {given}")


def describe(model: Any) -> ModelSummary:
    """A model's inputs, outputs and operators, those that opkiln cannot run included."""
    return load(model).summary()


def _from_file(path: Path) -> Model:
    with path.open("rb") as stream:
        # The name counts too, so that a damaged TFLite file is not reported as a damaged ONNX file.
        if _is_tflite(stream.peek(8)) or path.suffix == ".tflite":
            return _tflite().from_bytes(stream.read(), str(path))
    return _onnx().from_file(path)


def _is_tflite(start: bytes) -> bool:
    return start[4:8] == b"TFL3"


# Each format is imported when it is first met, so that nobody pays for one that is never used.
# Ctrl-C is deferred meanwhile, because an interrupted import leaves an extension module broken.


def _onnx() -> "type[OnnxModel]":
    with importing():
        from opkiln.frontends.onnx.model import OnnxModel

    return OnnxModel


def _tflite() -> "type[TfliteModel]":
    with importing():
        from opkiln.frontends.tflite.model import TfliteModel

    return TfliteModel
