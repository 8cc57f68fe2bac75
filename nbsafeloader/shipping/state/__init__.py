"""What a forked child inherits besides objects."""
