"""These tests use a GPU where there is one, and otherwise Triton's interpreter."""

import importlib.util
import os

import pytest

from opkiln.conv import execution
from opkiln.session.devices import why_no_gpu


@pytest.fixture(autouse=True)
def gpu(monkeypatch, request):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton; `make gpu` installs it")
    if not os.environ.get("TRITON_INTERPRET") and why_no_gpu():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    request.getfixturevalue("bounds_checked")
    yield
    execution.forget()
