"""What every route needs: keys, bodies, error replies and event streams."""
