"""Find the best setting under a budget, measuring as little as will do."""
