"""Kernels on chips with little shared memory. `test_compilation.py` checks what they really take."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from harness import check_twins, random_array
from opkiln import ResourceError, ops
from opkiln.backends.gpu.device import KernelCall
from opkiln.backends.gpu.opening import open_device


@pytest.mark.parametrize(("head", "shared_kib"), [(128, 99), (160, 64), (128, 16)])
def test_attention_is_right_with_smaller_blocks(head, shared_kib, monkeypatch):
    device, rng = open_device(), np.random.default_rng(0)
    monkeypatch.setattr(device, "chip", replace(device.chip, shared_bytes=shared_kib << 10))

    def attention(q, k, v):
        return ops.matmul(ops.softmax(ops.matmul(q, ops.move_axis(k, -1, -2)) * 0.125), v)

    arrays = [random_array(rng, (1, 1, length, head)) for length in (40, 37, 37)]
    check_twins(attention, *arrays, dynamic=False, backend="gpu")


def test_a_kernel_that_does_not_fit_gets_fewer_stages(monkeypatch):
    import triton

    from opkiln.backends.gpu import compiler

    def launch_with(limit):
        def run(num_stages, **options):
            if 40_000 * num_stages > limit:
                raise triton.OutOfResources(40_000 * num_stages, limit, "shared memory")
            return num_stages

        monkeypatch.setattr(compiler, "_defined", lambda name, text: SimpleNamespace(run=run))
        return compiler.run(KernelCall("matmul", "", 1, (), {"num_stages": 3}), "cuda")

    assert [launch_with(limit) for limit in (120_000, 100_000, 50_000)] == [3, 2, 1]
    with pytest.raises(ResourceError, match="matmul kernel needs 40,000 of shared memory"):
        launch_with(30_000)
