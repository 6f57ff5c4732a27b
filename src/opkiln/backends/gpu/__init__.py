"""The GPU back end: the same fused groups, as Triton kernels.

    legalize   rewrites what has no kernel, and turns every product into a `Contraction`
    kernels    write Triton source for each group, through `source` and `tiles`
    steps      joins the launches into `segments`, each replayed as a CUDA graph
    plan       keeps the steps and the constants; `frame` is one call of it
    device     memory and launching: PyTorch's on a GPU, NumPy's under Triton's interpreter

Triton and PyTorch are imported only once `opening` has chosen a device.
"""
