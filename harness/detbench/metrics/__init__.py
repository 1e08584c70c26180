"""Matching, average precision and the pycocotools cross-check."""
