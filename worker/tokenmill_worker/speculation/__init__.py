"""Guesses the next few tokens, so that one forward pass can confirm several."""
