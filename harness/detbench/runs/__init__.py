"""Plan rows, measure them in workers, store them in a run folder, and read them back."""
