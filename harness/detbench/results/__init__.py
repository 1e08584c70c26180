"""Runs and rows, scored from the store."""
