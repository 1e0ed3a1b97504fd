"""The built-in engine, which batches jobs through a model and a sampler."""
