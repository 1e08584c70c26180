"""Match boxes to objects, and compute AP, intervals, thresholds, error types and slices."""
