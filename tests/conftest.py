import pytest

from harness import COMPILED
from opkiln.backends.cpu.target import runnable_targets
from opkiln.conv import execution


@pytest.fixture(autouse=True, scope="session")
def no_tuning_results(tmp_path_factory):
    """Tests neither read nor write the user's database."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPKILN_TUNING_DB", str(tmp_path_factory.mktemp("tuning") / "tuning.sqlite"))
        yield


_WIDTHS = [name for name in runnable_targets() if name not in ("avx512-bf16", "avx512", "avx2-vnni", "sse2")]


@pytest.fixture(params=_WIDTHS[: None if COMPILED == "cpu" else 1] or ["sse2"])
def target(request, monkeypatch):
    """Runs a test on each vector width that this processor has."""
    monkeypatch.setenv("OPKILN_TARGET", request.param)
    execution.forget()
    yield
    execution.forget()
