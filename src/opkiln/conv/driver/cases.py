"""From the flags of one command to its convolutions, one for each direction."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from opkiln.conv.calls import Rounding
from opkiln.conv.driver.flags import DEFAULTS, TYPE_WORDS, Settings
from opkiln.conv.execution import BackendChoice
from opkiln.conv.problem import Direction, Problem
from opkiln.errors import InputError
from opkiln.graph import DType, dtypes
from opkiln.ops.windows import Ints

_WIDE = {"fp32": dtypes.float32, "fp16": dtypes.float16, "bf16": dtypes.bfloat16, "int8": dtypes.int8}
_TYPES = {
    "fnuz": _WIDE | {"fp8": dtypes.float8_e4m3fnuz, "bf8": dtypes.float8_e5m2fnuz},
    "ocp": _WIDE | {"fp8": dtypes.float8_e4m3fn, "bf8": dtypes.float8_e5m2},
}
_DIRECTIONS = {
    Direction.FORWARD: (1, ("in", "fil", "out")),
    Direction.BACKWARD_DATA: (2, ("out", "fil", "in")),
    Direction.BACKWARD_WEIGHTS: (4, ("out", "in", "fil")),
}
"""The bit in `--forw`, and the flags' names for the two operands and the result."""
_CASTS = {"in": "in_cast_type", "fil": "wei_cast_type", "out": "out_cast_type"}
_MIOPEN_SOLVER = re.compile(r"(transposed)?conv|gemm|fft", re.IGNORECASE)
"""How their names begin: ConvBinWinograd3x3U, GemmFwd1x1_0_1, fft."""


@dataclass(frozen=True)
class ConvCase:
    """A problem, and how to run it."""

    problem: Problem
    orders: tuple[Ints, ...]
    """For the two operands and the result: the problem's axes, in the order in which they are stored."""
    title: str
    solver: str | None
    miopen_solver: str | None
    """One of MIOpen's own that was asked for. The library chooses in its place."""
    search: bool
    iterations: int | None
    verify: bool
    rounding: Rounding
    seed: int
    backend: str
    threads: int


def cases_of(given: Settings) -> list[ConvCase]:
    settings = DEFAULTS | given
    wanted = settings["forw"] or 0b111  # 0 asks for every direction
    return [_case(settings, direction) for direction, (bit, _) in _DIRECTIONS.items() if wanted & bit]


def _case(settings: Settings, direction: Direction) -> ConvCase:
    _, tensors = _DIRECTIONS[direction]
    stored = [_axes(settings, f"{tensor}_layout") for tensor in tensors]
    channels_last = _axes(settings, "in_layout").endswith("C")
    space = _space(settings)
    layout = f"N{space}C" if channels_last else f"NC{space}"
    problem = _problem(settings, direction, layout)
    solver, miopen_solver = _solvers(settings)
    return ConvCase(
        problem,
        orders=tuple(tuple(map(layout.index, axes)) for axes in stored),
        title=_title(settings, problem),
        solver=solver,
        miopen_solver=miopen_solver,
        search=bool(settings["search"]),
        iterations=settings["iter"],
        verify=bool(settings["verify"]),
        rounding=settings["rounding"],
        seed=settings["seed"],
        backend=settings["backend"],
        threads=settings["threads"],
    )


def _solvers(settings: Settings) -> tuple[str | None, str | None]:
    """Ours and MIOpen's, of which at most one is named. Any other name is likely a misspelling."""
    known = BackendChoice(settings["backend"], settings["threads"]).open().solvers
    if not (name := settings["solution"]):
        return None, None
    if (ours := name.lower().replace("-", "_")) in known:
        return ours, None
    if _MIOPEN_SOLVER.match(name):
        return None, name
    raise InputError(f"there is no solver {name!r}; choose from {', '.join(known)}")


def _problem(settings: Settings, direction: Direction, layout: str) -> Problem:
    def shape(outer: int, channels: int, sizes: Ints) -> list[int]:
        named = {"N": outer, "C": channels, **dict(zip(_space(settings), sizes, strict=True))}
        return [named[axis] for axis in layout]

    transposed, groups = settings["mode"] == "trans", max(settings["group_count"], 1)
    c, k = settings["in_channels"], settings["out_channels"]
    if c % groups or k % groups:
        raise InputError(f"the channels, {c} in and {k} out, must both divide into {groups} groups")
    filters, per_filter = (c, k) if transposed else (k, c)
    for name in ("in", "fil", "conv_stride", "dilation"):
        for axis in _space(settings).lower():
            if not settings[f"{name}_{axis}"]:
                raise InputError(f"--{name}_{axis} must be at least 1, not 0")

    _, tensors = _DIRECTIONS[direction]
    operands = tensors[:2]
    types, element = _TYPES[settings["fp8"]], TYPE_WORDS[settings["type"]]
    stored = {"in": element, "fil": element, "out": settings["dy_type"] or element}
    return Problem(
        shape(settings["batchsize"], c, _each_axis(settings, "in")),
        shape(filters, per_filter // groups, _each_axis(settings, "fil")),
        [types[stored[tensor]] for tensor in operands],
        direction,
        stride=_each_axis(settings, "conv_stride"),
        padding=_padding(settings),
        dilation=_each_axis(settings, "dilation"),
        groups=groups,
        layout=layout,
        out_dtype=_result_type(settings),
        transposed=transposed,
        output_padding=_each_axis(settings, "trans_output_pad") if transposed else 0,
        round_to=[types.get(settings[_CASTS[tensor]]) for tensor in operands],
    )


def _result_type(settings: Settings) -> DType | None:
    if settings["result_type"]:
        return _TYPES[settings["fp8"]][settings["result_type"]]
    return dtypes.int32 if settings["type"] == "convint8" else None


def _padding(settings: Settings) -> Ints:
    """As in MIOpenDriver: "same" pads both sides alike, and a mode holds only where no filter is dilated."""
    sizes, filters, strides, dilations = (
        _each_axis(settings, name) for name in ("in", "fil", "conv_stride", "dilation")
    )
    is_dilated = max(dilations) != 1 and max(filters) != 1
    has_modes = settings["mode"] == "conv" and not is_dilated
    if settings["pad_mode"] == "default" or not has_modes:
        return _each_axis(settings, "pad")
    if settings["pad_mode"] == "valid":
        return (0,) * len(sizes)
    axes = zip(sizes, filters, strides, strict=True)
    return tuple(max(taps - (size % stride or stride), 0) // 2 for size, taps, stride in axes)


def _space(settings: Settings) -> str:
    return "DHW"[-settings["spatial_dim"] :]


def _each_axis(settings: Settings, name: str) -> Ints:
    return tuple(settings[f"{name}_{axis}"] for axis in _space(settings).lower())


def _axes(settings: Settings, flag: str) -> str:
    """A layout's letters. The 2-D names serve for every rank."""
    layout, space = settings[flag], _space(settings)
    axes = layout if "D" in layout else layout.replace("HW", space)
    if set(axes) != set(f"NC{space}"):
        raise InputError(f"--{flag} {layout} does not go with --spatial_dim {len(space)}")
    return axes


def _title(settings: Settings, problem: Problem) -> str:
    """Such as `convfp8 16x128x28x28 k64 f3x3 p1x1`. What is at its default is left out."""

    def joined(numbers: Sequence[int]) -> str:
        return "x".join(map(str, numbers))

    padding = [before for before, _ in problem.padding]
    layouts = [_axes(settings, f"{tensor}_layout") for tensor in _CASTS]
    words = [
        settings["type"],
        joined([settings["batchsize"], settings["in_channels"], *problem.space(problem.x_shape)]),
        f"k{settings['out_channels']}",
        f"f{joined(problem.space(problem.w_shape))}",
    ]
    if any(padding):
        words.append(f"p{joined(padding)}")
    if max(problem.stride) > 1:
        words.append(f"s{joined(problem.stride)}")
    if max(problem.dilation) > 1:
        words.append(f"d{joined(problem.dilation)}")
    if problem.groups > 1:
        words.append(f"g{problem.groups}")
    if problem.transposed:
        words.append("trans")
    if any(problem.output_padding):
        words.append(f"+{joined(problem.output_padding)}")
    if not all(layout.startswith("NC") for layout in layouts):
        words.append("/".join(layouts) if len(set(layouts)) > 1 else layouts[0])
    return " ".join(words)
