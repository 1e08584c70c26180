"""Budgets, the decision, comparisons, NMS sweeps and searches. They return typed results."""
