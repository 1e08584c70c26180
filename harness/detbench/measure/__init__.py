"""From a request to stored measurements: the plan, the worker and its clock, the executors."""
