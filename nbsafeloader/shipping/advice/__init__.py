"""Advice on a value that cannot be sent, written from the user's own source.

`usage.py` finds the lines that use the value, among those that `lines.py` reads. `edits.py` wraps
its assignment in `per_worker`, where that plainly changes nothing. `hazards.py` knows writers and
streams, and `fixes.py` chooses the words.
"""
