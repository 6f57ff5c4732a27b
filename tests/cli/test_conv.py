import json
from pathlib import Path

import numpy as np
import pytest

import opkiln.conv
from opkiln.conv import memory
from opkiln.conv.driver import flags

SMALL = ("-n", 2, "-c", 4, "-H", 9, "-W", 8, "-k", 6)
HUGE = ("-n", 1024, "-c", 2048, "-H", 2048, "-W", 2048, "-k", 2048, "-y", 1, "-x", 1)
TABLE = "n\tc\th\tw\tk\ty\tx\n2\t4\t9\t8\t6\t3\t3\n1024\t2048\t2048\t2048\t2048\t1\t1\n"


@pytest.fixture(autouse=True)
def tuning_database(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_TUNING_DB", str(tmp_path / "tuning"))


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each call of the library."""
    calls, run = [], opkiln.conv.run

    def recorded(*arguments, **keywords):
        calls.append(keywords)
        return run(*arguments, **keywords)

    monkeypatch.setattr(opkiln.conv, "run", recorded)
    return calls


def reported():
    return json.loads(Path("out.json").read_text())["cases"]


def test_a_pasted_command(cli):
    result = cli.succeeds(
        "conv", "./bin/MIOpenDriver", "convfp8", *SMALL, "-#", 1, "-S", -1, "--json", "out.json"
    )
    assert result.row("convfp8")[:5] == ["convfp8", "2x4x9x8", "k6", "f3x3", "forward"]
    assert result.out.endswith("3 convolutions: 3 verified\n")
    assert [case["positions"] for case in reported()] == [2 * 6 * 7 * 6, 2 * 4 * 9 * 8, 6 * 4 * 3 * 3]
    for case in reported():
        assert 0.01 < case["error"] < 0.04  # that of three bits of mantissa
        assert case["gflops"] == pytest.approx(2 * 504 * 36 / case["seconds"] / 1e9)


@pytest.mark.parametrize(
    "command",
    [
        "convint8 -F 1 -g 2",
        "convint8 -F 1 --result_type fp16",
        "convbfp16 -F 1 -m trans -u 2 -Y 1 -p 1",
        "convfp16 -F 2 -R fp8 -T bf8",
        "convfp8 -F 4 --fp8 ocp --dy_type bf8 --rounding stochastic --seed 7",
        "conv -F 1 -I NHWC -f CHWN",
        "conv -F 1 -_ 3 -! 4 -I NDHWC -O NDHWC -f NDHWC",
        "convbfp8 -_ 1 --backend reference",
    ],
)
def test_variants_verify(cli, command):
    cli.succeeds("conv", *command.split(), *SMALL, "-i", 1, "--json", "out.json")
    assert {case["status"] for case in reported()} == {"verified"}


@pytest.mark.parametrize(
    ("damage", "reason"),
    [(np.negative, "positions are wrong"), (np.zeros_like, "all zero"), (None, "NaN")],
)
def test_a_wrong_result_fails(cli, monkeypatch, damage, reason):
    run = opkiln.conv.run

    def wrong(*arguments, out, **keywords):
        if damage:  # or else nothing is written
            out[...] = damage(run(*arguments, **keywords))

    monkeypatch.setattr(opkiln.conv, "run", wrong)
    result = cli.invoke("conv", "convfp8", *SMALL, "-F", 1, "--json", "out.json")
    assert result.status == 1
    assert reason in result.out
    assert reason in reported()[0]["reason"]
    assert "1 unverified" in cli.succeeds("conv", "convfp8", *SMALL, "-F", 1, "-V", 0).out


def test_iterations_follow_one_untimed_call(cli, calls):
    cli.succeeds("conv", "convfp8", *SMALL, "-F", 1, "-i", 3, "--solver", "direct", "--threads", 1)
    assert [(call["solver"], call["threads"], call["scale"]) for call in calls] == [("direct", 1, 1 / 8)] * 4


def test_a_search_shows_each_solver_and_is_remembered(cli):
    command = ("conv", "convfp8", *SMALL, "-F", 1, "--json", "out.json")
    result = cli.succeeds(*command, "-s", 1)
    (searched,) = reported()
    assert result.out.count("searched") == len(searched["search"]) > 1
    assert searched["solver"] == searched["search"][0]["solver"]
    cli.succeeds(*command)
    assert reported()[0]["solver"] == searched["solver"]


def test_listing_solvers_runs_nothing(cli, calls):
    result = cli.succeeds("conv", "convfp8", *HUGE, "-F", 1, "--solvers")
    assert "no:" in result.row("winograd")
    assert result.out.count("chosen") == 1
    assert not calls


def test_too_large_is_an_error_alone_and_a_line_in_a_file(cli, monkeypatch):
    needs = f"needs {2 * 2**43 + 2**22:,} bytes"
    assert needs in cli.refuses("conv", "convfp8", *HUGE)
    Path("table.tsv").write_text(TABLE)
    result = cli.succeeds("conv", "table.tsv")
    assert f"refused: {needs}" in result.out
    assert result.out.endswith("2 convolutions: 1 verified, 1 refused\n")
    monkeypatch.setattr(memory, "available_memory", lambda: memory.RESERVE)
    assert "2 refused" in cli.succeeds("conv", "convfp16", "table.tsv").out


def test_a_file_goes_on_after_a_bad_line(cli, monkeypatch):
    run = opkiln.conv.run

    def run_but_for_seed_7(*arguments, **keywords):
        if keywords["seed"] == 7:
            raise opkiln.InputError("a late error")
        return run(*arguments, **keywords)

    monkeypatch.setattr(opkiln.conv, "run", run_but_for_seed_7)
    Path("lines.txt").write_text("conv -S fastest\nconv --seed 7\nconv\n")
    result = cli.invoke("conv", "lines.txt", *SMALL, "-F", 1, "-i", 1, "--json", "out.json")
    assert result.status == 2
    assert "lines.txt, line 1: there is no solver" in result.err
    assert "lines.txt, line 2: a late error" in result.err
    assert [(case["line"], case["status"]) for case in reported()] == [(3, "verified")]
    assert [bad["line"] for bad in json.loads(Path("out.json").read_text())["bad_lines"]] == [1, 2]


def test_a_solver_of_miopens_warns_once(cli):
    result = cli.invoke("conv", "conv", *SMALL, "-F", 3, "-i", 1, "-N", 1, "-S", "ConvOclDirectFwd")
    assert result.status == 0 and result.out.endswith("2 verified\n")
    (warning,) = result.err.splitlines()
    assert warning.startswith("warning: ConvOclDirectFwd")


def test_other_operations_are_counted(cli):
    Path("lines.txt").write_text("MIOpenDriver pool -n 1\nMIOpenDriver convfp8\nMIOpenDriver pool -n 2\n")
    assert "skipped: 2 pool" in cli.succeeds("conv", "lines.txt", *SMALL, "-F", 1).out


def test_bad_usage(cli):
    Path("table.tsv").write_text(TABLE)
    assert "give a type" in cli.refuses("conv")
    assert "winograd does not apply" in cli.refuses("conv", "conv", *SMALL, "-y", 2, "--solver", "winograd")
    assert "implicit_gemm" in cli.refuses("conv", "table.tsv", "--solver", "fastest")
    assert "abacus" in cli.refuses("conv", "table.tsv", "--backend", "abacus")
    assert "no folder" in cli.refuses("conv", "table.tsv", "--json", "missing/out.json")


def test_help_lists_every_flag(cli):
    words = cli.succeeds("conv", "--help").out.replace(",", " ").split()
    assert {f"--{name}" for name in (*flags.FLAGS, "solver", "solvers", "json")} <= set(words)
