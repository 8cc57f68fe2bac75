"""Settings, errors, the patch registry, import hooks and temp files."""
