"""TFLite models. The answers are stored beside the file, or else they are LiteRT's on seeded inputs."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from opkiln import frontends
from opkiln.conformance.cases import Case, DataSet, Tolerance
from opkiln.conformance.files import reading
from opkiln.errors import InputError, UnsupportedError
from opkiln.graph import dtypes
from opkiln.peers.adapters.registry import find_adapter

SEED = 0
FLOAT_SHARE = 1e-3
QUANTIZED_STEPS = dict.fromkeys(("int8", "uint8", "int16", "uint16"), 3)


def recognises(path: Path) -> bool:
    return path.suffix == ".tflite" and path.is_file()


def read(path: Path, name: str) -> list[Case]:
    name = name.removesuffix(path.suffix)
    inputs, outputs = path.with_suffix(".inputs.npz"), path.with_suffix(".outputs.npz")
    if not outputs.exists():
        feeds = _arrays(inputs) if inputs.exists() else {}
        return [Case(name, path, [DataSet(feeds, {})], Tolerance(0, 0), complete=_ask_litert)]
    data = DataSet(_arrays(inputs), _arrays(outputs))
    if not data.expected:
        raise InputError(f"{outputs}: there is no array, so nothing would be checked")
    return [Case(name, path, [data], _tolerance(data))]


def _arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), np.load(path) as arrays:
        return dict(arrays)


def _ask_litert(case: Case) -> Case:
    assert isinstance(case.model, Path)
    model = frontends.load(case.model)
    generator = np.random.default_rng(SEED)
    feeds = {
        arg.name: _seeded(arg.dtype, arg.shape, generator) for arg in model.inputs if arg.dtype is not None
    }
    feeds |= case.data_sets[0].feeds
    names = [arg.name for arg in model.outputs]
    try:
        answers = find_adapter("litert").load_tflite(case.model)(names, feeds)
    except Exception as error:
        raise UnsupportedError(f"no outputs are stored, and LiteRT gives none: {error}") from error
    data = DataSet(feeds, dict(zip(names, answers, strict=True)))
    return replace(case, data_sets=[data], tolerance=_tolerance(data), complete=None)


def _seeded(dtype: np.dtype, declared: list | None, generator: np.random.Generator) -> np.ndarray:
    shape = [size if isinstance(size, int) else 1 for size in declared or ()]
    if dtypes.is_float(dtype):
        return generator.uniform(-1, 1, shape).astype(dtype)
    if dtype.name in QUANTIZED_STEPS:
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return generator.integers(0, 2, shape).astype(dtype)  # wider integers are mostly indices


def _tolerance(data: DataSet) -> Tolerance:
    """A deep network's rounding errors follow the size of a whole output, not that of each value."""
    peaks = [
        float(np.abs(array[np.isfinite(array)]).max(initial=0))
        for array in map(np.asarray, data.expected.values())
        if dtypes.is_float(array.dtype)
    ]
    least_peak = min((peak for peak in peaks if peak > 0), default=0)
    return Tolerance(FLOAT_SHARE * least_peak, FLOAT_SHARE, steps=QUANTIZED_STEPS)
