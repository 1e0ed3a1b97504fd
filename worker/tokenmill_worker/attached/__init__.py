"""The engine that drives another server, such as vLLM. It never imports torch."""
