"""A worker's metrics and summary lines."""
