"""Which images show the same scene: groups within a set, and copies across splits."""
