"""A digest of the source that shapes generated code, so that stale code is never loaded."""

import hashlib
import os
from pathlib import Path

_PACKAGES = "system", "host", "graph", "ops", "passes", "backends"


def on_disk() -> str:
    root, digest = Path(__file__).parent, hashlib.sha256()
    sources = sorted(source for package in _PACKAGES for source in (root / package).rglob("*.py"))
    for source in [*sources, *root.glob("records.py")]:
        digest.update(source.read_bytes())
    # An application that is frozen without its source has no way to tell its versions apart.
    return digest.hexdigest() if sources else os.urandom(32).hex()


AT_IMPORT = on_disk()
"""Later, an upgrade may have replaced the files of the code that is running."""
