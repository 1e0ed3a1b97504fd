"""What the commands that administer a running fleet share."""
