"""Find the best setting under a budget, while measuring as little as possible."""
