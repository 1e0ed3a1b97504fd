"""A front end's metrics, traces and summary lines."""
