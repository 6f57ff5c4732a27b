"""What `opkiln conv` does: read MIOpenDriver's command lines, then run, time and verify each convolution.

sources        a command or a file, to the settings of each line (with `flags` and `tables`)
cases          settings, to a problem for each direction
trial          runs and times one
verification   compares its result with `reference`
"""
