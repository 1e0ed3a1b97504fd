"""The native families: what each one's config.json and tensors mean to the one decoder."""
