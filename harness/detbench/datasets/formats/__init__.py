"""A short module for each label format."""
