"""Object code on disk. The cache is disposable: whatever goes wrong with it costs only a recompile."""

import contextlib
import hashlib
import os

import llvmlite

from opkiln import source_digest
from opkiln.files import write_whole
from opkiln.system.folders import cache_folder

_DIGEST_BYTES = 32


def _generator_version() -> str:
    """The compiler is imported later than the package. After an upgrade in between, it is a mixture."""
    source = source_digest.AT_IMPORT if source_digest.is_unchanged() else os.urandom(32).hex()
    return f"{llvmlite.__version__} {source}"


_GENERATOR_VERSION = _generator_version()


def key(description: str) -> str:
    return hashlib.sha256(f"{_GENERATOR_VERSION} {description}".encode()).hexdigest()[:40]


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
