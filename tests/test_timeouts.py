"""The project's settings end a test that hangs."""

import subprocess
import sys
from pathlib import Path

import pytest

SETTINGS = Path(__file__).parents[1] / "pyproject.toml"
DEADLOCK = """
import ctypes

def test_deadlock():
    library, mutex = ctypes.{}(None), ctypes.create_string_buffer(64)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="locks a mutex of Linux's C library")
@pytest.mark.parametrize(
    ("library", "limit"), [("CDLL", "timeout"), ("PyDLL", "faulthandler_timeout")], ids=["no GIL", "GIL held"]
)
def test_a_hang_in_native_code_ends(library, limit, tmp_path):
    (tmp_path / "test_hang.py").write_text(DEADLOCK.format(library))
    options = ["-c", SETTINGS, "-o", f"{limit}=1", "-p", "no:cacheprovider", "--noconftest"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path / "test_hang.py"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode != 0
    assert "Timeout" in finished.stdout + finished.stderr
    assert "in test_deadlock" in finished.stdout + finished.stderr
