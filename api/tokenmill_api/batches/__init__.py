"""Files and batches: their records in Redis, their bytes in storage, and each stage of a batch."""
