"""Payloads: all that one start of a process, or one message to a running process, sends.

The payload of a start holds these parts, in this order:

1. For a DataLoader, its large built-in containers, which a child can load ahead of the rest.
2. The main pickle: library patches that involve the user's code, the value itself (such as a
   dataset), and then start hooks, implicit globals and the entries of `lru_cache`s.
3. Extra definitions: the notebook's other functions and classes, in case the child reads a pickle.
4. Large buffers, such as the memory of arrays, which each child maps copy-on-write.
5. A manifest: what to import and patch before the main pickle, and where the buffers are.

Read `builder.py` (the parent pickles), `sender.py` (the parent writes a file, and gives each child
its handles) and `receiver.py` (the child maps the file and loads it), in that order.

`messages.py` and `definition_payloads.py` serve queues and pools, whose readers are already
running. `fixes.py` and `source_usage.py` write the advice for a value that cannot be sent.

This package may import `libraries`, `reducers`, `pickling`, `memory` and `base`.
"""
