"""Records, model metadata and the broker: what the front end and the workers have in common."""

__version__ = "0.1.0"
