"""The reducers package."""
