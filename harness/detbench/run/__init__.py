"""Planning, executing and storing a benchmark run."""
