"""A row as a bundle to take away, and a model at work on new images."""
