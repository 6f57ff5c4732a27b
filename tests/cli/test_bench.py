import json
import re
import sys

from opkiln import StepProfile
from opkiln.backends.cpu.ceilings import Ceilings
from opkiln.cli.commands.bench import print_profile


def test_bench_profiles_and_compares_with_a_peer(cli, digits):
    result = cli.succeeds("bench", digits / "digits.onnx", "--seconds", 0, "--against", "onnxruntime")
    assert "conv2" in result.out
    assert result.row("onnxruntime")
    difference = re.search(r"speed of onnxruntime; outputs differ by (\S+)", result.out)
    assert float(difference[1]) < 1e-4


def test_a_missing_peer_says_how_to_install_it(cli, subtract, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert "pip install openvino" in cli.refuses("bench", subtract, "--against", "openvino")


def test_the_profile_ranks_steps_and_marks_host_operators(capsys):
    steps = [
        StepProfile(kernel="unique", sources=("u",), seconds=0.001, flops=0, bytes=2_000_000, host=True),
        StepProfile(kernel="matmul", sources=tuple("abcde"), seconds=0.003, flops=6e7, bytes=3e6, host=False),
    ]
    print_profile(steps, top=2, ceilings=Ceilings(flops=40e9, bytes=8e9))
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:4]]
    assert rows == [
        "matmul 3 ms 75.0% 20.0 1.0 50% a, b, c and 2 more",
        "unique (host) 1 ms 25.0% - 2.0 25% u",
    ]


def test_the_trace_lays_the_steps_end_to_end(cli, digits, tmp_path):
    cli.succeeds("bench", digits / "digits.onnx", "--seconds", 0, "--trace", tmp_path / "trace.json")
    first, second, *_ = events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (first["ts"], second["ts"]) == (0, first["dur"])
    assert any("conv2" in source for event in events for source in event["args"]["sources"])
