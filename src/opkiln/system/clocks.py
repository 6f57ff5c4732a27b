"""The clock that generated code reads."""

import time

READ_CLOCK = "clock_gettime"
"""The C function. It takes a clock, and the address of two words for seconds and nanoseconds."""
MONOTONIC = time.CLOCK_MONOTONIC
