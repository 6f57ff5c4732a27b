"""Lists in the forms that other projects keep."""

import pytest

from harness import shared
from opkiln import InputError
from opkiln.conformance import Result, SkipList, Status, read_cases
from opkiln.conformance.names import read_aliases, reversed_aliases
from opkiln.conformance.skips import update_skip_file

RUN_LIST = """{"gpu": {
  "node": ["test_abs", /* "test_add", */ {"name": "opset{7,8}/test_clip"}, "!(opset14)/test_pad",],
  "ops": ["conv.jsonc"]
}}"""


def test_a_run_list_skips_what_it_does_not_name(tmp_path):
    path = tmp_path / "list.jsonc"
    path.write_text(RUN_LIST)
    skips = SkipList.read(path, section="gpu")
    kept = ["test_abs", "opset9/test_abs", "test_clip", "opset8/test_clip", "opset13/test_pad", "conv/a/b"]
    left = ["test_add", "test_abs_2", "opset9/test_clip", "opset14/test_pad", "conv-transpose/a/b"]
    assert [name for name in kept + left if skips.reason(name)] == left
    assert [entry.text for entry in skips.unmatched(kept[:-1])] == ["conv.jsonc"]
    with pytest.raises(InputError, match="--section: gpu"):
        SkipList.read(path)


def test_suite_names_and_aliases_survive_an_update(tmp_path):
    path = tmp_path / "list.skip"
    path.write_text("GeneratedTests.abs_\nGeneratedTests.exp\nReduce.l1\nGeneratedTests.mul\n")
    results = [Result(name, Status.FAIL, "wrong") for name in ("abs", "Reduce/l1", "mul")]
    passes = [Result("exp", Status.PASS), Result("mul", Status.PASS)]
    update_skip_file(path, results + passes, {"abs_": "abs"})
    assert path.read_text().split() == ["GeneratedTests.abs_", "Reduce.l1", "GeneratedTests.mul"]


def test_aliases_need_tabs(tmp_path):
    (tmp_path / "names.tsv").write_text("a\tb\n\nc,d\n")
    with pytest.raises(InputError, match="line 3"):
        read_aliases(tmp_path / "names.tsv")


@pytest.mark.parametrize(
    "text",
    [
        "abs_\tabs\tABS\nneg_\tneg\n",
        "listed_name\tcorpus_name\nabs_\tabs\nneg_\tneg\nTotal\t\n",
        "operation\tcorpus_name\tlisted_name\nABS\tabs\tabs_\n\tneg\tneg_\n",
        "\ufeffRenamed tests\r\n\r\nCase name;Listed name\r\nabs;abs_\r\n;\r\nneg;neg_\r\n",
        "# case\tlisted\nabs\tabs_\nlisted,case\nneg_,neg\n",
    ],
)
def test_aliases_go_by_their_header(tmp_path, text):
    (tmp_path / "names.tsv").write_bytes(text.encode())
    assert read_aliases(tmp_path / "names.tsv") == {"abs_": "abs", "neg_": "neg"}


def test_aliases_in_the_wrong_columns_are_noticed(tmp_path):
    (tmp_path / "names.tsv").write_text("CAST\tcast_1_\tcast_1\nCAST\tcast_2_\tcast_2\n")
    with pytest.raises(InputError, match="line 2: 'CAST' stands for both"):
        read_aliases(tmp_path / "names.tsv")
    assert reversed_aliases({"abs": "abs_", "neg_": "neg", "exp": "exp"}, {"abs", "neg", "exp"}) == ["abs"]


def test_onerts_list_skips_the_right_nnapi_cases():
    table = shared("skiplists/onert-names.tsv")
    rows = [line.split("\t") for line in table.read_text().splitlines()[1:]]
    skips = SkipList.read(shared("skiplists/onert-backend.skip"), aliases=read_aliases(table))
    names = [case.name for case in read_cases([shared("nnapi")])]
    assert {name for name in names if skips.reason(name)} == {row[1] for row in rows} - {"-"}
    absent = {f"GeneratedTests.{row[0]}" for row in rows if row[1] == "-"}
    assert {entry.text for entry in skips.unmatched(names)} == absent


def test_onnx_runtimes_lists_are_read():
    rocm = SkipList.read(shared("skiplists/onnxruntime-rocm-excluded.txt"))
    assert len(rocm.entries) == 154 and rocm.reason("ReductionOpTest.ReduceL1")
    web = SkipList.read(shared("skiplists/ortweb-suite-test-list.jsonc"), section="webgl")
    assert web.reason("test_abs") is web.reason("test_clip") is web.reason("abs/a/b") is None
    assert web.reason("test_averagepool_2d_pads")
