"""The base.objects package."""
