"""Compiles kernels for a GPU that is not here, and prints what each one's assembly holds, as JSON.

python gpu_templates.py sm_90 templates float16
"""

import json
import re
import sys

import numpy as np

import opkiln
from harness import program
from offline_gpu import OfflineDevice
from opkiln import conv, ops
from opkiln.backends.gpu import launch, opening
from opkiln.graph import dtypes
from opkiln.ops.arithmetic import FUNCTIONS
from small_networks import cnn, pictures, sentences, transformer

MATRIX_INSTRUCTION = re.compile(r"\b(?:wgmma\.mma_async|mma\.sync|v_mfma_)[\w.]*")


def attention(q, k, v):
    q, k, v = (ops.dequantize(x, 0.5) if x.dtype in dtypes.FLOAT8 else x for x in (q, k, v))
    result = ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2)) * 0.125), v)
    return ops.cast(result, dtypes.bfloat16)


def templates(dtype):
    def matmul(a, b):
        return ops.round_to_nearest(ops.relu(ops.matmul(ops.widen(a), ops.widen(b))), dtype)

    arrays = [np.zeros(shape, dtype) for shape in ((2048, 512), (512, 1024))]
    program(matmul, [(None, 512), (512, 1024)], "gpu")(arrays)
    program(attention, [(None, 4, None, 64)] * 3, "gpu")([np.zeros((2, 4, 256, 64), dtype)] * 3)
    for direction in conv.Direction:
        problem = conv.Problem(
            (16, 28, 28, 128), (128, 3, 3, 128), dtype, direction, padding=1, layout="NHWC"
        )
        conv.run(
            problem, *(np.zeros(shape, dtype) for shape in problem.operand_shapes), scale=0.5, backend="gpu"
        )


def wide_heads(dtype):
    """The attention kernels that want the most shared memory."""

    def biased(q, k, v, bias):
        return ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2)) + bias), v)

    for head in (128, 256):
        declared, x = (None, 2, None, head), np.zeros((2, 2, 256, head), dtype)
        program(attention, [declared] * 3, "gpu")([x] * 3)
    x, bias = np.zeros((2, 2, 256, 128), dtype), np.zeros((2, 2, 256, 256), dtype)
    program(biased, [x.shape] * 3 + [bias.shape], "gpu")([x, x, x, bias])


def the_rest():
    """Every other kernel with 64-bit offsets, and every function of the GPU's math library."""
    launch.MAX_INT32_INDEX = 0

    def build(x, rows):
        unary = [
            name for name, f in FUNCTIONS.items() if "f" in f.kinds and getattr(f.reference, "nin", 0) == 1
        ]
        every = [ops.elementwise(name, x) for name in (*unary, "erf", "erfc")]
        every += [ops.elementwise(name, x, x + 1) for name in ("pow", "rem", "atan2")]
        scattered = [ops.scatter(x, rows, x, combine) for combine in ("replace", "add", "mul")]
        return (
            sum(every),
            *scattered,
            ops.accumulate("mul", x, 1),
            ops.arg_reduce("max", x, 1),
            ops.from_dims(x.shape),
        )

    program(build, [None, None], "gpu")([np.zeros((4, 8)), np.zeros(4, np.int64)])
    for model, feeds in ((transformer(), sentences(2, 8)), (cnn(), pictures(2, 8))):
        opkiln.InferenceSession(model, backend="gpu").run(None, feeds)


if __name__ == "__main__":
    target, what, *types = sys.argv[1:]
    device = OfflineDevice(target)
    opening._device = lambda interpreted: device
    {"templates": templates, "wide_heads": wide_heads, "rest": the_rest}[what](*map(np.dtype, types))
    found = [
        {
            "name": kernel.name,
            "instructions": sorted(
                set(MATRIX_INSTRUCTION.findall(kernel.asm.get("ptx") or kernel.asm["amdgcn"]))
            ),
            "shared": kernel.metadata.shared,
        }
        for kernel in device.kernels
    ]
    print(json.dumps(found))
