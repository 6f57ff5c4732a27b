"""Kernels compile for real GPUs, and the templates reach their tensor cores."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TEMPLATES = {"matmul", "attention", "conv", "conv_transpose", "conv_filter_gradient"}
SHARED_BYTES = {"sm_89": 99 << 10, "sm_90": 227 << 10, "gfx942": 64 << 10}


def compiled(target, *what):
    """In a process of its own, since Triton either compiles or interprets."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["AMDGCN_USE_BUFFER_OPS"] = "0"  # Triton 3.6 would import PyTorch, only to decide against them
    command = [sys.executable, Path(__file__).parents[1] / "gpu_templates.py", target, *what]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    kernels = json.loads(finished.stdout.splitlines()[-1])
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_BYTES[target]
    return kernels


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("sm_89", "float16", r"mma\.sync.*f32\.f16\.f16"),
        ("sm_89", "float8_e4m3fn", r"mma\.sync.*f32\.e4m3\.e4m3"),
        ("sm_90", "float16", r"wgmma.*f32\.f16\.f16"),
        ("sm_90", "bfloat16", r"wgmma.*f32\.bf16\.bf16"),
        ("sm_90", "float8_e4m3fn", r"wgmma.*f32\.e4m3\.e4m3"),
        ("sm_90", "float8_e5m2", r"wgmma.*f32\.e5m2\.e5m2"),
        ("gfx942", "float16", r"v_mfma_f32_\w+_f16"),
        ("gfx942", "bfloat16", r"v_mfma_f32_\w+_bf16"),
        ("gfx942", "float8_e4m3fnuz", r"v_mfma_f32_\w+_fp8_fp8"),
        ("gfx942", "float8_e5m2fnuz", r"v_mfma_f32_\w+_bf8_bf8"),
    ],
)
def test_each_template_uses_the_tensor_cores(target, dtype, instruction):
    kernels = compiled(target, "templates", dtype)
    assert {
        x["name"] for x in kernels if any(re.match(instruction, line) for line in x["instructions"])
    } == TEMPLATES


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("target", ["sm_89", "gfx942"])
def test_attention_with_wide_heads_fits_shared_memory(target, dtype):
    assert [kernel["name"] for kernel in compiled(target, "wide_heads", dtype)] == ["attention"] * 3


@pytest.mark.parametrize("target", SHARED_BYTES)
def test_the_other_kernels_compile(target):
    assert {kernel["name"] for kernel in compiled(target, "rest")} >= {
        *("elementwise", "iota", "shape", "scatter", "reduce", "pool", "direct"),
        *("softmax", "normalize", "accumulate", "arg_reduce", "matmul", "attention"),
    }
