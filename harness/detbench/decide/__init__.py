"""Decisions about rows. They return typed results, which `render` puts into words."""
