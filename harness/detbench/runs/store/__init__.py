"""The run folder and its formats: what was planned, measured and scored."""
