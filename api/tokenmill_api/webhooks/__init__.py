"""Tells tenants of their jobs' and batches' endings."""
