"""`launch()`: call a function on several ranks of a process group, and return their results.

Start with `launch.py`, which checks the request. `local.py` and `on_ray.py` are the two back ends,
and `rank.py` has what they share.

This package may import `loaders` and everything below it, but not `diagnosis` or `adapters`.
"""
