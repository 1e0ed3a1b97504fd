"""The records of files and batches, and the agenda of chores, as Redis holds them."""
