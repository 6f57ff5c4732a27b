"""Each function here writes the source of one kind of kernel, and says how many programs run it."""
