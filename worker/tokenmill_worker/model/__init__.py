"""Checkpoints, and the forward pass that turns a batch of tokens into logits."""
