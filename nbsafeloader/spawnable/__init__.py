"""The spawnable package."""
