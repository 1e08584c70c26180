"""Read labels and predictions, match classes by name, and find related images and leaks."""
