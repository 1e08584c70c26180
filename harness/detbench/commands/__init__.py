"""The commands. Each has one module, which holds its Python function and its flags.

The function `NAME` does the work and returns a result. `NAME_command` declares the flags, calls
that function, prints the result and sets the exit code.
"""
