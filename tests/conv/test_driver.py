"""Reading flags, files of driver lines and tables, and the memory that is free."""

import pytest

from harness import shared
from opkiln import InputError, OpkilnError
from opkiln.conv import Problem
from opkiln.conv.driver import flags
from opkiln.conv.driver.sources import read_file, read_source

SMALL = "-n 2 -c 4 -H 9 -W 8 -k 6 -y 3 -x 2"
X, W = (2, 4, 9, 8), (6, 4, 3, 2)


def cases(command):
    return [case for _, case in read_source(*flags.parse(command.split())).cases]


def problems(command):
    return [case.problem for case in cases(command)]


@pytest.fixture
def read(tmp_path):
    def read(text, **overrides):
        (tmp_path / "problems.txt").write_bytes(text.encode())
        return read_file(tmp_path / "problems.txt", overrides)

    return read


def test_defaults_are_miopens():
    directions = ("forward", "backward_data", "backward_weights")
    assert problems("conv") == [Problem((100, 3, 32, 32), (32, 3, 3, 3), "float32", d) for d in directions]


def test_short_and_long_flags_of_every_axis():
    short = (
        "-_ 3 -n 1 -c 4 -k 6 -g 2 -! 7 -H 8 -W 9 -@ 1 -y 2 -x 3 -# 4 -u 3 -v 2 -$ 0 -p 1 -q 2 "
        "-^ 3 -l 1 -j 2 -% 3 -Y 2 -X 1 -m trans -F 1"
    )
    names = {f"-{flag.short}": f"--{flag.name}" for flag in flags.FLAGS.values()}
    long = " ".join(names.get(word, word) for word in short.split())
    geometry = {"stride": (4, 3, 2), "padding": (0, 1, 2), "dilation": (3, 1, 2), "output_padding": (3, 2, 1)}
    expected = Problem((1, 4, 7, 8, 9), (4, 3, 1, 2, 3), groups=2, transposed=True, **geometry)
    assert problems(f"conv {short}") == problems(f"./bin/MIOpenDriver conv {long}") == [expected]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("convfp8 -F 1", [Problem(X, W, "float8_e4m3fnuz")]),
        ("convbfp8 -F 1 --fp8 ocp", [Problem(X, W, "float8_e5m2")]),
        ("convint8 -F 1", [Problem(X, W, "int8", out_dtype="int32")]),
        ("convbfp16 -F 6", [Problem(X, W, "bfloat16", d) for d in ("backward_data", "backward_weights")]),
        (
            "convfp8 -F 3 --dy_type bf8",
            [
                Problem(X, W, "float8_e4m3fnuz"),
                Problem(X, W, ("float8_e5m2fnuz", "float8_e4m3fnuz"), "backward_data"),
            ],
        ),
        (
            "convfp16 -F 5 -U fp8 -T bf8 -R -1",
            [
                Problem(X, W, "float16", round_to=("float8_e4m3fnuz", None)),
                Problem(X, W, "float16", "backward_weights", round_to=("float8_e5m2fnuz", "float8_e4m3fnuz")),
            ],
        ),
        ("conv -F 1 -_ 1", [Problem((2, 4, 8), (6, 4, 2))]),
        ("conv -F 1 -g 0 -# 0 -t 1 -S 85 -b 0 -Y 1", [Problem(X, W)]),
        ("conv -F 1 -N 1 -M 0 -& 3 -~ 2 -J 1 --init_output_nan 1", [Problem(X, W)]),
        ("conv -F 1 -z same -p 5", [Problem(X, W, padding=(1, 0))]),
        ("conv -F 1 -z same -u 3", [Problem(X, W, stride=(3, 1))]),
        ("conv -F 1 -z same -l 2 -q 1", [Problem(X, W, dilation=(2, 1), padding=(0, 1))]),
        ("conv -F 1 -z valid -p 5", [Problem(X, W)]),
    ],
)
def test_flags(words, expected):
    assert problems(f"{words} {SMALL}") == expected


def test_each_tensor_has_its_own_layout():
    (case,) = cases(f"conv {SMALL} -F 2 -I NHWC -f CHWN")
    assert case.problem == Problem((2, 9, 8, 4), (6, 3, 2, 4), direction="backward_data", layout="NHWC")
    assert case.orders == ((0, 3, 1, 2), (3, 1, 2, 0), (0, 1, 2, 3))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("conv -b 1", "--bias"),
        ("conv -r 2", "--pad_val"),
        ("conv -L 4", "vectorised layouts"),
        ("conv --weights w.bin", "operands from files"),
        ("conv -F 8", "from 0 to 7, not '8'"),
        ("conv -n -1", "--batchsize"),
        ("conv -n", "expected one argument"),
        ("conv -u 0", "--conv_stride_h must be at least 1"),
        ("conv --batch 1", "no flag --batch"),
        ("conv -g 2", "must both divide into 2 groups"),
        ("conv -y 40", "leave no result"),
        ("conv -I NDHWC", "--spatial_dim 2"),
        ("convint8 -U fp8", "not int8"),
        ("convfp64", "neither a file nor a type"),
        ("-n 1", "give a type"),
    ],
)
def test_bad_commands(command, message):
    with pytest.raises(OpkilnError, match=message):
        cases(command)


def test_file_of_lines(read):
    source = read(
        "\ufeff# two layers\r\n\r\n"
        f"./bin/MIOpenDriver convfp16 {SMALL} \\\r\n  -# 1 -F 1  # -F 2\r\n"
        "./bin/MIOpenDriver bnormfp16 -n 2\r\npool -n 2\r\n"
        f"opkiln conv conv {SMALL} '-!' 1 -F 1\r\nconvbfp16 {SMALL} -F 1"
    )
    expected = [(3, Problem(X, W, "float16")), (7, Problem(X, W)), (8, Problem(X, W, "bfloat16"))]
    assert [(line, case.problem) for line, case in source.cases] == expected
    assert source.skipped == {"bnormfp16": 1, "pool": 1}


def test_log_and_overrides(read):
    source = read(
        "Epoch 1: it's starting\nMIOpen(HIP): Info [get_device_name] Raw device name: gfx90a\n"
        f"MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv {SMALL} -m conv -F 4 -t 1\n"
        "MIOpen(HIP): Command [LogCmdTensorOp] ./bin/MIOpenDriver tensorop -n 1\n",
        batchsize=1,
        forw=1,
        type="convfp16",
    )
    assert [(line, case.problem) for line, case in source.cases] == [(3, Problem((1, *X[1:]), W, "float16"))]
    assert source.skipped == {"tensorop": 1}


@pytest.mark.parametrize("delimiter", ["\t", ",", ", ", ";", "   "])
def test_table_by_header_in_any_order(read, delimiter):
    rows = ["x Y stride_x pad_y K W H C N name", "2 3 2 1 6 8 9 4 2 conv1"]
    text = "Layers\n\n" + "\n".join(delimiter.join(row.split()) for row in rows * 2) + f"\n{delimiter * 9}\n"
    expected = Problem(X, W, "float8_e4m3fnuz", stride=(1, 2), padding=(1, 0))
    assert [(line, case.problem) for line, case in read(text).cases] == [(4, expected), (6, expected)]


def test_table_with_optional_cells(read):
    source = read("type,c,d,h,w,k,z,y,x,g\nconv,4,5,9,8,6,1,3,2,\n,4,5,9,8,6,1,3,2,2.0", batchsize=2)
    assert [case.problem for _, case in source.cases] == [
        Problem((2, 4, 5, 9, 8), (6, 4, 1, 3, 2)),
        Problem((2, 4, 5, 9, 8), (6, 2, 1, 3, 2), "float8_e4m3fnuz", groups=2),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("conv --json x", "line 1: --json is for the whole run"),
        ("n c h w k y x strdie_x\n", "line 1: there is no column 'strdie_x'"),
        ("n c h w k y x fil_w\n", "line 1: the column 'fil_w' repeats"),
        ("n c h w k y x\n1 1 4 4 1 1", "line 2: the row has 6 cells, and the header 7"),
        ("n c h w y x\n1 1 4 4 1 1", "line 2: the row has no value for k"),
        ("n c h w k y x\n1 1 4 4.5 1 1 1", "line 2: '4.5' is not a valid in_w"),
        ("n c h w k y x\n#REF! 1 4 4 1 1 1", "line 2: '#REF!' is not a valid batchsize"),
        ("1 1 4 4 1 1 1", "holds no convolutions"),
        ("", "holds no convolutions"),
        ("c\0o\0n\0v\0", "not UTF-8"),
    ],
)
def test_bad_files(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("conv -n one", "-n/--batchsize"),
        ("conv -n 1 2", "'2' is not a flag"),
        ("conv -n '1", "No closing quotation"),
        ("conv -b 1", "-b/--bias"),
        ("conv -S fastest", "there is no solver 'fastest'"),
        ("MIOpenDriver convfp64 -n 1", "expected one of conv, "),
        ("cnov -n 1", "expected one of conv, "),
    ],
)
def test_a_bad_line_spoils_no_other(read, line, reason):
    source = read(f"conv -F 1\n\n{line}\nconv -F 1")
    assert [number for number, _ in source.cases] == [1, 4]
    (message,) = source.errors()
    assert f"problems.txt, line 3: {reason}" in message


@pytest.mark.parametrize(
    "name", ["ConvBinWinograd3x3U", "GemmFwd1x1_0_1", "fft", "ConvMPBidirectWinograd<2-3>"]
)
def test_miopens_solvers_leave_the_choice_open(name):
    (case,) = cases(f"conv -F 1 -S {name}")
    assert (case.solver, case.miopen_solver) == (None, name)


@pytest.mark.parametrize(
    "row",
    [
        "3,8,18,16,12,6,4,Total",
        "3,8,18,16,12,6,4,Summe",
        "3,8,18,16,12,6,4,",
        "Total,8,18,16,12,6,4,",
        "TOTAL:",
        "3,,,,,,,Grand total",
        "2,4,9,8,6,3,2,Average",
        "Max,4,9,8,6,3,2,",
    ],
)
def test_a_row_of_totals_is_no_problem(read, row):
    source = read(f"n,c,h,w,k,y,x,name\n1,4,9,8,6,3,2,mean\n2,4,9,8,6,3,2,total_loss\n{row}\n")
    assert [number for number, _ in source.cases] == [2, 3]
    assert (source.summaries, source.bad_lines) == ([4], [])


def test_each_header_rules_the_rows_under_it(read):
    source = read("n c h w k y x\n2 4 9 8 6 3 2\nk y x n c h w\n6 3 2 2 4 9 8\nn c h w k y ex\n2 4 9 8 6 3 2")
    assert [case.problem for _, case in source.cases] == [Problem(X, W, "float8_e4m3fnuz")] * 2
    assert [number for number, _ in source.bad_lines] == [5]


def test_the_shared_table():
    found = [case.problem for _, case in read_file(shared("conv/fp8-problems.tsv"), {}).cases]
    assert len(found) == 32
    assert found[8] == Problem((64, 128, 128, 64), (64, 128, 1, 1), "float8_e4m3fnuz")
