"""Turns tokens into text, and finds where a choice stops. It never imports torch."""
