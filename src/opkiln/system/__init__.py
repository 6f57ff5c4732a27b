"""Everything that asks the operating system: CPUs, memory, threads, clocks, signals and `fork`."""
