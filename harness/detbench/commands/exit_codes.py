"""The exit codes of the `detbench` command, which scripts and CI jobs rely on."""

DONE = 0
FAILED = 1  # A row failed, nothing fits the budget, or `compare` found a regression.
BAD_INPUT = 2
INCONCLUSIVE = 3  # `compare` could show neither a pass nor a regression.
CRASHED = 4
INTERRUPTED = 130  # Shells give 128 + SIGINT for Ctrl-C.
