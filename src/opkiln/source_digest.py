"""A digest of the source that shapes generated code, so that stale code is never loaded."""

import hashlib
import os
from pathlib import Path

_ROOT = Path(__file__).parent
_PACKAGES = "system", "host", "graph", "ops", "passes", "backends"

_SOURCES = sorted(
    f"{folder}/{name}"
    for package in _PACKAGES
    for folder, _, names in os.walk(_ROOT / package)
    for name in names
    if name.endswith(".py")
)


def _digest() -> str:
    if not _SOURCES:  # an application that is frozen without its source cannot tell its versions apart
        return os.urandom(32).hex()
    digest = hashlib.sha256()
    for source in [*_SOURCES, f"{_ROOT}/records.py"]:
        digest.update(Path(source).read_bytes())
    return digest.hexdigest()


def _change_times() -> list[int]:
    return [os.stat(source).st_ctime_ns for source in _SOURCES]  # noqa: PTH116 (`Path` doubles the time)


_CHANGE_TIMES = _change_times()
AT_IMPORT = _digest()
"""Later, an upgrade may have replaced the files of the code that is running."""


def is_unchanged() -> bool:
    try:
        return _change_times() == _CHANGE_TIMES
    except FileNotFoundError:
        return False
