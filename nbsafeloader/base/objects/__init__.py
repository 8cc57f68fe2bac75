"""Inspect the user's objects, modules and code without running any of it.

Start with `origins` (is a module the user's or a library's?) and `object_graph` (what does an
object hold?). The pickler, the diff of libraries, the diagnosis and export all build on these. Only
the rest of `base` may be imported.
"""
