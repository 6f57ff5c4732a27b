"""MIOpenDriver's convolution flags, and a few of our own."""

import argparse
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from opkiln.errors import InputError, UnsupportedError

Settings = dict[str, Any]
"""Values by the flags' long names. The word that names the type, such as convfp8, is under "type"."""

TYPE_WORDS = {
    "conv": "fp32",
    "convfp16": "fp16",
    "convbfp16": "bf16",
    "convint8": "int8",
    "convfp8": "fp8",
    "convbfp8": "bf8",
}
_FLOATS = ("fp32", "fp16", "bf16", "fp8", "bf8")
_LAYOUTS = ("NCHW", "NHWC", "CHWN", "NCDHW", "NDHWC", "NCW", "NWC")


@dataclass(frozen=True)
class Flag:
    short: str
    name: str
    read: Callable[[str], Any]
    """Raises a ValueError that says what the value must be."""
    default: Any
    help: str
    aliases: tuple[str, ...] = ()

    @property
    def spellings(self) -> list[str]:
        long = [f"--{name}" for name in (self.name, *self.aliases)]
        return [f"-{self.short}", *long] if self.short else long


def _whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"must be a whole number {bounds}")
        return int(text)

    return read


def _one_of(choices: Collection[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"must be one of {', '.join(choices)}")

    return read


def _solver(text: str) -> str | None:
    """MIOpen's numbers name its own kernels, so any number leaves the choice to the library."""
    return None if text.removeprefix("-").isdecimal() else text


def _each_axis(shorts: str, name: str, default: int, help: str) -> list[Flag]:
    """One flag for each of depth, height and width. They accept 0, which 2-D problems give as their depth."""
    axes = zip(shorts, ("depth", "height", "width"), strict=True)
    return [
        Flag(short, f"{name}_{axis[0]}", _whole(0), default, f"{help}, in {axis}") for short, axis in axes
    ]


read_type = _one_of(TYPE_WORDS)
_layout, _cast, _switch = _one_of(_LAYOUTS), _one_of(("-1", *_FLOATS)), _whole(0, 1)

_SHAPES = (
    Flag("_", "spatial_dim", _whole(1, 3), 2, "1 (width), 2 (and height) or 3 (and depth)"),
    Flag("n", "batchsize", _whole(1), 100, "batch size"),
    Flag("c", "in_channels", _whole(1), 3, "channels of x"),
    Flag("k", "out_channels", _whole(1), 32, "channels of y"),
    Flag("g", "group_count", _whole(0), 1, "groups"),
    *_each_axis("!HW", "in", 32, "size of x"),
    *_each_axis("@yx", "fil", 3, "size of the filter"),
    *_each_axis("#uv", "conv_stride", 1, "stride"),
    *_each_axis("$pq", "pad", 0, "padding on each side"),
    *_each_axis("^lj", "dilation", 1, "dilation"),
    *_each_axis("%YX", "trans_output_pad", 0, "cells added to a transposed result"),
    Flag("m", "mode", _one_of(("conv", "trans")), "conv", "conv, or trans for transposed"),
    Flag("z", "pad_mode", _one_of(("default", "same", "valid")), "default", "default, same or valid"),
    Flag("I", "in_layout", _layout, "NCHW", f"how x is stored: {', '.join(_LAYOUTS)}"),
    Flag("f", "fil_layout", _layout, "NCHW", "how w is stored"),
    Flag("O", "out_layout", _layout, "NCHW", "how y is stored"),
)
_TYPES = (
    Flag("U", "in_cast_type", _cast, "-1", f"round x on the way in: {', '.join(_FLOATS)}"),
    Flag("R", "wei_cast_type", _cast, "-1", "round w on the way in"),
    Flag("T", "out_cast_type", _cast, "-1", "round dy on the way in"),
    Flag("", "fp8", _one_of(("fnuz", "ocp")), "fnuz", "the family of fp8 and bf8: fnuz or ocp"),
    Flag("", "dy_type", _one_of(_FLOATS), None, "store dy in this type, such as bf8 beside fp8 weights"),
    Flag("", "result_type", _one_of(_FLOATS), None, "the result's type, if not the first operand's"),
    Flag("", "rounding", _one_of(("nearest", "stochastic")), "nearest", "nearest or stochastic"),
)
_RUNNING = (
    Flag("F", "forw", _whole(0, 7), 0, "bits: 1 forward, 2 data, 4 weights; 0 is all"),
    Flag("i", "iter", _whole(1), None, "timed calls; without it, up to 10 in about 2 s"),
    Flag("V", "verify", _switch, 1, "1 verifies against float64"),
    Flag("s", "search", _switch, 0, "1 times every solver, and remembers the fastest"),
    Flag(
        "S", "solution", _solver, None, "one of our solvers; for MIOpen's, the library chooses", ("solver",)
    ),
    Flag("", "backend", str, "cpu", "cpu, gpu or reference"),
    Flag("", "threads", _whole(0, 1024), 0, "0 means one per usable CPU"),
    Flag("", "seed", _whole(0, (1 << 32) - 1), 0, "of operands, sampled positions and stochastic rounding"),
)
_IGNORED = (
    Flag("t", "time", str, None, "the time is always shown"),
    Flag("w", "wall", str, None, "the time is always wall-clock time"),
    Flag("P", "printconv", str, None, "the problem is always shown"),
    Flag("o", "dump_output", str, None, "no tensor is written to a file"),
    Flag("C", "verification_cache", str, None, "the reference is computed each time"),
    Flag("G", "gpualloc", str, None, "operands are in main memory"),
    Flag("N", "init_output_nan", str, None, "the result always starts as NaN"),
    Flag("M", "math_type", str, None, "float32 is never narrowed to TF32"),
    Flag("&", "tuning_policy", str, None, "only -s 1 searches"),
    Flag("~", "gpubuffer_check", str, None, "buffers have no guard pages"),
    Flag("J", "use_hip_graph", str, None, "the back end decides what it replays"),
)
_LACKING = (
    Flag("b", "bias", str, "0", "a bias"),
    Flag("r", "pad_val", str, "0", "padding other than zeros"),
    Flag("Z", "tensor_vect", str, "0", "vectorised layouts"),
    Flag("L", "vector_length", str, "1", "vectorised layouts"),
    Flag("d", "in_data", str, "", "operands from files"),
    Flag("e", "weights", str, "", "operands from files"),
    Flag("D", "dout_data", str, "", "operands from files"),
    Flag("a", "in_bias", str, "", "a bias"),
)
_SECTIONS = {
    "Shapes": _SHAPES,
    "Types": _TYPES,
    "Running": _RUNNING,
    "Accepted and ignored": _IGNORED,
    "Not supported, so refused unless at the default": _LACKING,
}
FLAGS = {flag.name: flag for section in _SECTIONS.values() for flag in section}
DEFAULTS: Settings = {name: flag.default for name, flag in FLAGS.items()}

_INTRODUCTION = f"""Usage: opkiln conv TYPE [FLAGS]
       opkiln conv [TYPE] FILE [FLAGS]

Verify, time and tune convolutions, in MIOpenDriver's words.
TYPE is one of {", ".join(TYPE_WORDS)}.
FILE holds driver lines or a table. A type or flags beside it override every line.

The whole run:
  -h, --help                show this message
  --solvers                 list which solvers apply, and why not; run nothing
  --json FILE               write the results here too

Every flag below takes a value. Defaults are in brackets."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


@functools.cache
def _parser() -> argparse.ArgumentParser:
    parser = _Parser(argument_default=argparse.SUPPRESS, allow_abbrev=False, add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--solvers", action="store_true")
    parser.add_argument("--json", type=Path)
    for flag in FLAGS.values():
        parser.add_argument(*flag.spellings)
    return parser


def usage() -> str:
    lines = [_INTRODUCTION]
    for title, flags in _SECTIONS.items():
        lines.append(f"\n{title}:")
        for flag in flags:
            default = "" if flag.default in (None, "", "-1") else f" [{flag.default}]"
            lines.append(f"  {', '.join(flag.spellings):26}{flag.help}{default}")
    return "\n".join(lines)


def parse(words: Sequence[str]) -> tuple[Settings, list[str]]:
    """The flags that are given, and the other words."""
    given, others = _parser().parse_known_args(words)
    for word in others:
        if word.startswith("-"):
            raise InputError(f"there is no flag {word}; `opkiln conv --help` lists them")
    settings = vars(given)
    settings |= {name: read_flag(name, text) for name, text in settings.items() if name in FLAGS}
    return settings, others


def read_flag(name: str, text: str) -> Any:
    flag = FLAGS[name]
    spelled = "/".join(flag.spellings)
    if flag in _LACKING and text != flag.default:
        raise UnsupportedError(f"{spelled} is {text!r}, but opkiln conv does not support {flag.help}")
    try:
        return flag.read(text)
    except ValueError as error:
        raise InputError(f"{spelled} {error}, not {text!r}") from None
