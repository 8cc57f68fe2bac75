"""The reducers.readers package."""
