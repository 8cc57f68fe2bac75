"""Memory files, mapped files and handles."""
