"""The libraries package."""
