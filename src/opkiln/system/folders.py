"""Where opkiln keeps its files."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Holds what can be made again, such as compiled kernels. It may not exist yet."""
    return Path(os.environ.get("OPKILN_CACHE_DIR") or platformdirs.user_cache_dir("opkiln"))
