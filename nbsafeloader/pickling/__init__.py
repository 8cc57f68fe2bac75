"""The pickling package."""
