"""`tokenmill batch`: a client of the Files and Batch APIs."""
