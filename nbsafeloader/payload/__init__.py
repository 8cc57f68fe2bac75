"""The payload package."""
