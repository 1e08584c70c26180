"""Public Python functions that have no command. They are kept apart so that each imports little."""
