"""Embedding and reranking on an attached engine."""
