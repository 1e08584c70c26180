"""Find the images that show the same scene: groups within a set, and copies across splits."""
