"""`tokenmill chores`: the rq jobs that run batches, deliver webhooks and expire files."""
