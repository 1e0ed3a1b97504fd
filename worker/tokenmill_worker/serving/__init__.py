"""Runs any engine for the fleet: claims jobs, holds their leases and logs their events."""
