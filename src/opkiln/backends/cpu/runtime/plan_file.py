"""Saving a program's plans, and running them in another process without the compiler.

    plan_file.save(path, program.plans)
    results = plan_file.load(path)(arguments)

A file is the length of a JSON header in 8 bytes, that header, the arrays, and a CRC-32 of all that. The
arrays are mapped, so processes share them. It holds machine code, so it deserves the trust that a program
does. Like the kernel cache it is disposable: only the opkiln that wrote it opens it.
"""

import json
import mmap
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opkiln import records, source_digest
from opkiln.backends.cpu.runtime.binding import BoundPlan
from opkiln.backends.cpu.runtime.frame import Arenas
from opkiln.backends.cpu.runtime.plan import CpuPlan
from opkiln.errors import GuardFailed, ModelError, UnsupportedError
from opkiln.files import write_whole
from opkiln.host.kinds import Kind, kind_of
from opkiln.system.memory import CACHE_LINE

Plans = Sequence[tuple[tuple[Kind, ...], Any]]
"""Bound plans, each with the kinds of the arguments that it takes."""

_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4


@records.record
class _SavedPlan(NamedTuple):
    kinds: tuple[Kind, ...]
    plan: CpuPlan
    bodies: list[list[Any]]
    """For each branch or loop on the host, the saved plans that its body had."""


class LoadedProgram:
    """A function on arrays. It raises `GuardFailed` for a call that none of its plans serves."""

    def __init__(self, saved: list[_SavedPlan], idle_arenas: list[Arenas]) -> None:
        self.plans = [
            (kinds, BoundPlan(plan, [LoadedProgram(body, idle_arenas) for body in bodies], idle_arenas))
            for kinds, plan, bodies in saved
        ]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        given = tuple(map(kind_of, arguments))
        for kinds, plan in self.plans:
            if kinds == given:
                try:
                    return plan.run(arguments)
                except GuardFailed:
                    continue
        raise GuardFailed


def save(path: str | Path, plans: Plans) -> None:
    arrays: dict[int, np.ndarray] = {}
    encoded = records.encode(_as_saved(plans), arrays)
    table, pieces, offset = [], [], 0
    for key, array in arrays.items():
        table.append([key, array.dtype.name, array.shape, offset])
        pieces.append(_padded(array.tobytes()))
        offset += len(pieces[-1])
    header = json.dumps({"opkiln": source_digest.AT_IMPORT, "arrays": table, "plans": encoded}).encode()
    contents = b"".join([_padded(len(header).to_bytes(_LENGTH_BYTES, "little") + header), *pieces])
    write_whole(Path(path), contents + _checksum(contents))


def load(path: str | Path) -> LoadedProgram:
    try:
        with Path(path).open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if _checksum(memoryview(memory)[:-_CHECKSUM_BYTES]) != memory[-_CHECKSUM_BYTES:]:
            raise ValueError("the file is damaged")
        end = _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES], "little")
        header = json.loads(memory[_LENGTH_BYTES:end])
        if header["opkiln"] != source_digest.AT_IMPORT:
            raise UnsupportedError(f"{path} was saved by another version of opkiln")
        start = _padded_length(end)
        arrays = {
            key: np.ndarray(shape, np.dtype(dtype), memory, start + offset)
            for key, dtype, shape, offset in header["arrays"]
        }
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ModelError(f"cannot read the plans in {path}: {error}") from error
    return LoadedProgram(records.decode(header["plans"], arrays), [])


def _as_saved(plans: Plans) -> list[_SavedPlan]:
    return [_SavedPlan(kinds, x.data, [_as_saved(body.plans) for body in x.bodies]) for kinds, x in plans]


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")


def _padded(data: bytes) -> bytes:
    return data.ljust(_padded_length(len(data)), b"\0")


def _padded_length(length: int) -> int:
    """Whole cache lines, and a spare one that integer kernels may read into."""
    return (length + 2 * CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
