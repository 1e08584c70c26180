"""Readers for labels and predictions, and class matching."""
