"""Object code on disk. The cache is disposable: whatever goes wrong with it costs only a recompile."""

import contextlib
import hashlib
import os
from pathlib import Path

import llvmlite

from opkiln.files import write_whole
from opkiln.system.folders import cache_folder

_DIGEST_BYTES = 32
_ENGINE = "graph", "ops", "passes", "backends"
"""The packages whose source can shape generated code."""


def _generator_version() -> bytes:
    """Changes with LLVM and with the engine's source, so stale code is never loaded."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    root = Path(__file__).parents[3]
    sources = sorted(source for package in _ENGINE for source in (root / package).rglob("*.py"))
    for source in sources:
        digest.update(source.read_bytes())
    # An application that is frozen without its source has no way to tell its versions apart.
    return digest.digest() if sources else os.urandom(_DIGEST_BYTES)


_GENERATOR_VERSION = _generator_version()
"""Taken on import. Later, an upgrade may have replaced the files of the code that is running."""


def key(description: str) -> str:
    return hashlib.sha256(_GENERATOR_VERSION + description.encode()).hexdigest()[:40]


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        stored = (cache_folder() / f"{key}.o").read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        write_whole(cache_folder() / f"{key}.o", _checksum(key, code) + code)
