"""The CPU back end: graphs become machine code through LLVM.

    legalize   rewrites products into the forms that the kernels take: see `solvers` and `products`
    groups     picks the kernel for each fused group, as `backends.scheduling` asks
    assemble   writes the launches as bytecode for the native loop
    frame      runs that bytecode

`codegen` is the layer in which `kernels` are written, and `runtime` holds the native loop and threads.
"""
