"""The queue, the logs and the leases, in Redis. docs/storage.md describes the stored format."""
