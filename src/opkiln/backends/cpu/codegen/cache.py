"""Object code on disk. The cache is disposable: whatever goes wrong with it costs only a recompile."""

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs

_DIGEST_BYTES = 32


def folder() -> Path:
    return Path(os.environ.get("OPKILN_CACHE_DIR") or platformdirs.user_cache_dir("opkiln"))


@cache
def _generator_version() -> bytes:
    """Changes with LLVM and with any source file that emits code, so stale code is never loaded."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    root = Path(__file__).parent.parent
    for source in sorted((*root.rglob("*.py"), *root.parent.glob("arithmetic/*.py"))):
        digest.update(source.read_bytes())
    return digest.digest()


def key(description: str) -> str:
    return hashlib.sha256(_generator_version() + description.encode()).hexdigest()[:40]


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        stored = (folder() / f"{key}.o").read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), suffix=".part", delete=False) as part:
            part.write(_checksum(key, code) + code)
        Path(part.name).replace(folder() / f"{key}.o")
