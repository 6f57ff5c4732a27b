import json
from pathlib import Path

import pytest

from conformance.samples import listed, operator_test, tensor, write_folder, write_operator_file
from harness import shared


@pytest.fixture
def suite(tmp_path):
    write_folder(tmp_path / "suite/right")
    write_folder(tmp_path / "suite/wrong sign", outputs=[tensor(-1, 2)])
    write_operator_file(tmp_path / "suite/foo.jsonc", operator_test("Foo", [listed(1)], [listed(1)]))
    return "check", "suite", "--backend", "reference", "--jobs", 1


def statuses():
    return {case["name"]: case["status"] for case in json.loads(Path("report.json").read_text())["cases"]}


def test_the_written_skip_list_turns_a_run_green(cli, suite):
    result = cli.invoke(*suite, "--json", "report.json", "--write-skip", "known.skip")
    assert result.status == 1
    assert (
        "FAIL wrong sign\n    output 'y': 1 of 2 values differ; at [1] got -2.0, expected 2.0" in result.out
    )
    assert result.out.endswith("1 pass, 1 fail, 1 unsupported\n")
    assert statuses() == {"foo/Foo_test/T_2": "unsupported", "right": "pass", "wrong sign": "fail"}

    cli.succeeds(*suite, "--json", "report.json", "--skip", "known.skip")
    assert statuses() == {"foo/Foo_test/T_2": "skipped", "right": "pass", "wrong sign": "skipped"}


def test_filters_choose_cases(cli, suite):
    Path("all.skip").write_text("*")
    cli.succeeds(
        *suite, "--skip", "all.skip", "--filter", "r?ght", "--filter", "foo/*", "--json", "report.json"
    )
    assert list(statuses()) == ["foo/Foo_test/T_2", "right"]


def test_strict_fails_on_entries_that_are_out_of_date(cli, suite):
    Path("known.skip").write_text("foo/*\nwrong sign\n")
    strict = (*suite, "--skip", "known.skip", "--strict", "--filter", "-foo*")
    cli.succeeds(*strict)
    Path("known.skip").write_text("wrong sign\nright\n")
    result = cli.invoke(*strict)
    assert result.status == 1 and "FAIL right\n    passes, but is skipped" in result.out
    Path("known.skip").write_text("*\ngone\n")
    result = cli.invoke(*strict, "--shard", "9/9")
    assert result.status == 1 and "STALE gone matches no case (known.skip, line 2)" in result.out


def test_variants_are_added_on_request(cli, suite):
    assert cli.succeeds(*suite, "--list", "--filter", "right*").out == "right\n"
    assert "\nright/" in cli.succeeds(*suite, "--list", "--filter", "right*", "--variants").out


def test_several_back_ends_share_one_page(cli, suite):
    reports = "--json", "r.json", "--junit", "r.xml", "--html", "r.html"
    assert cli.invoke(*suite, "--backend", "onnxruntime", *reports).status == 1
    for backend in ("reference", "onnxruntime"):
        assert json.loads(Path(f"r.{backend}.json").read_text())["backend"] == backend
        assert "wrong sign" in Path(f"r.{backend}.xml").read_text()
        assert f"opkiln check suite --backend {backend} --filter" in Path("r.html").read_text()


def test_onnx_runtimes_known_faults_are_found_and_then_skipped(cli):
    command = "check", shared("pitfalls"), "--backend", "onnxruntime", "--jobs", 1
    assert cli.invoke(*command, "--write-skip", "ort.skip", "--json", "report.json").status == 1
    known = "conv_same_padding_dilated int64_pow_exact int64_reduce_sum_exact opt_noop_cast_reciprocal_mul"
    assert {statuses()[name] for name in known.split()} == {"fail"}
    cli.succeeds(*command, "--skip", "ort.skip", "--strict")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "no file or folder absent"),
        (["suite/right/model.onnx"], "holds no test cases"),
        (["--backend", "abacus"], "choose from cpu, reference, gpu, onnxruntime"),
        (["--backend", "json"], "not an onnx.backend"),
        (["--shard", "0/2"], "I from 1 to N"),
        (["--section", "webgl"], "--section needs"),
        (["--write-skip", "list.jsonc"], "not JSON"),
        (["--filter", "righ"], "no case matches 'righ'"),
        (["--skip", "absent.skip"], "absent.skip"),
        (["--json", "absent/report.json"], "there is no folder absent"),
        (["--write-skip", "suite"], "it is a folder"),
    ],
)
def test_bad_usage(cli, suite, arguments, message):
    assert message in cli.refuses(*suite, *arguments)
