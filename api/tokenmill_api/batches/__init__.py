"""The stages of a batch: validating its file, feeding its rows and assembling the results."""
