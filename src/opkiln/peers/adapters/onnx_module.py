"""Any module with the functions of `onnx.backend.base.Backend`."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import SkipTest

from opkiln.errors import UnsupportedError
from opkiln.peers.adapters.base import Adapter, RunFunction, read_onnx, switch_telemetry_off
from opkiln.peers.adapters.ort import UNSUPPORTED


@dataclass(frozen=True)
class OnnxModuleAdapter(Adapter):
    package: str

    def module(self) -> Any:
        switch_telemetry_off()
        return importlib.import_module(self.package)

    def load(self, model: bytes | Path) -> RunFunction:
        backend = self.module()
        proto = read_onnx(model)
        if hasattr(backend, "is_compatible") and not backend.is_compatible(proto):
            raise UnsupportedError(f"{self.package} says that the model is not compatible")
        prepared = backend.prepare(proto, "CPU")

        def run(names: list[str], feeds: dict[str, Any]) -> list[Any]:
            results = prepared.run([feeds[value.name] for value in proto.graph.input if value.name in feeds])
            outputs = dict(zip((value.name for value in proto.graph.output), results, strict=True))
            return [outputs[name] for name in names]

        return run

    def is_unsupported(self, error: Exception) -> bool:
        """ONNX's own runner skips a test on `SkipTest`. Many such modules wrap ONNX Runtime."""
        return isinstance(error, NotImplementedError | SkipTest) or bool(UNSUPPORTED.search(str(error)))
