"""The run folder: what was planned, what was measured, and what was scored."""
