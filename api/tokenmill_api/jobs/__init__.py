"""A request's way into a model's queue, and its reply's way out of the log."""
