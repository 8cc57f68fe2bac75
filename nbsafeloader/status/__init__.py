"""Measure loaders, workers and ranks, and advise on them, for the panel and `workers()`.

A child writes its counters into shared memory (shared_status.py). The parent keeps an entry for
each child and each loader (child_entry.py, loader_entry.py) on one board (board.py). On request,
the board turns the entries into plain records (records.py), which advice.py judges and text.py puts
into words. Start with records.py. frames.py finds the user's line in a stack.

This package may import pickling, memory and base. It starts no process and imports no IPython.
"""
