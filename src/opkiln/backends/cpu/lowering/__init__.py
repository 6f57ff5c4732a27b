"""Rewrites of the graph into the forms that the CPU's kernels take. `legalize` applies them."""
