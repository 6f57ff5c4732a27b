"""What `opkiln conv` does: read MIOpenDriver's words, then run, time and verify each convolution."""
