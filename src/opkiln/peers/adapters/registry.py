"""Finds the adapter that `--backend NAME` means."""

from importlib.metadata import EntryPoint, entry_points

from opkiln.errors import InputError, ResourceError
from opkiln.peers.adapters.base import Adapter, require_installed
from opkiln.peers.adapters.litert import LiteRtAdapter
from opkiln.peers.adapters.onnx_module import OnnxModuleAdapter
from opkiln.peers.adapters.openvino import OpenVinoAdapter
from opkiln.peers.adapters.ort import OnnxRuntimeAdapter
from opkiln.peers.adapters.own import OpkilnAdapter
from opkiln.session.devices import why_no_gpu

PLUG_IN_GROUP = "opkiln.backends"
ADAPTERS: dict[str, Adapter] = {
    "cpu": OpkilnAdapter("cpu"),
    "reference": OpkilnAdapter("reference"),
    "gpu": OpkilnAdapter("gpu"),
    "onnxruntime": OnnxRuntimeAdapter(),
    "openvino": OpenVinoAdapter(),
    "litert": LiteRtAdapter(),
}


def find_adapter(name: str) -> Adapter:
    """One of ours, a plug-in, or the `onnx.backend` module with this import name."""
    if name == "gpu" and (obstacle := why_no_gpu()):
        raise ResourceError(obstacle)
    if name in ADAPTERS:
        return _installed(ADAPTERS[name])
    plug_ins = entry_points(group=PLUG_IN_GROUP)
    if name in plug_ins.names:
        return _installed(_plug_in(plug_ins[name]))
    adapter = OnnxModuleAdapter(name)
    try:
        module = adapter.module()
    except Exception as error:
        raise InputError(
            f"there is no back end {name!r}; choose from {', '.join([*ADAPTERS, *sorted(plug_ins.names)])}, "
            f"or name an onnx.backend module ({error})"
        ) from error
    if not hasattr(module, "prepare"):
        raise InputError(f"the module {name} is not an onnx.backend: it has no function `prepare`")
    return adapter


def _installed(adapter: Adapter) -> Adapter:
    require_installed(adapter.package, known_as=adapter.package)
    return adapter


def _plug_in(entry: EntryPoint) -> Adapter:
    plug_in = f"the plug-in {entry.name} ({entry.value})"
    try:
        found = entry.load()
        adapter = found() if isinstance(found, type) else found
    except KeyError as error:  # its text is only the key
        raise InputError(f"{plug_in}: {error} is missing") from error
    except Exception as error:
        raise InputError(f"{plug_in}: {error}") from error
    if not isinstance(adapter, Adapter):
        raise InputError(f"{plug_in}: it is not an opkiln.conformance.Adapter")
    return adapter
