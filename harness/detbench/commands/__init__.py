"""One module for each command, with its Python function and its flags."""
