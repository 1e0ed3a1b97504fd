"""Runs a whole fleet on one machine, as real processes. Start from `fleet.run_fleet`."""
