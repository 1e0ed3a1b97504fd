"""The worker: claims jobs from the queue and generates their tokens."""
