"""The GPU back end: the same fused groups, as Triton kernels.

    legalize   rewrites what has no kernel, and turns every product into a `Contraction`
    kernels    write Triton source for each group, through `source` and `tiles`
    plan       joins the launches into `segments`, each replayed as a CUDA graph; `frame` is one call
    device     memory and launching: PyTorch's on a GPU, NumPy's under Triton's interpreter

Triton and PyTorch are imported only once `opening` has chosen a device.
"""
