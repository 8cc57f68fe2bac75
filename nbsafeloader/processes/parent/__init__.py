"""The supervisor, starting a child, interpreters, warm ones, and the listener."""
