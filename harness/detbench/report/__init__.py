"""Everything that is read from a run folder and shown to people."""
