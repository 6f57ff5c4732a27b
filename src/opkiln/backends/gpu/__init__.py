"""The GPU back end: the same fused groups, as Triton kernels.

    legalize   rewrites what has no kernel, and turns every product into a `Contraction`
    kernels    write Triton source for each group, through `source` and `tiles`
    plan       runs the steps, replaying each run of launches as a CUDA graph
    device     memory and launching: PyTorch's on a GPU, NumPy's under Triton's interpreter

Only `compiler`, `interpreted` and `torch_device` import Triton or PyTorch.
"""
