"""What a command's exit code means."""

DONE = 0
FAILED = 1  # a row failed, nothing fits, or a gate found a regression
BAD_INPUT = 2
INCONCLUSIVE = 3
CRASHED = 4
INTERRUPTED = 130
