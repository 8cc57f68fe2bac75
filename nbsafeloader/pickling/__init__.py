"""A pickler and an unpickler that send notebook code by value, and survive unpicklable objects.

The `Pickler` sends each object in the first of these ways that applies:

1. By name, as pickle does: the functions, classes and modules of installed libraries.
2. By value: the user's own functions, classes and modules, with the globals that they use.
3. By a reducer: the user's, one from `nbsafeloader.reducers`, or the object's own `__reduce__`.
4. As a `Placeholder`, which raises when it is used, if the reducer fails in either process.

Start with `pickler.py`. Its `Destination` says who will read the pickle, `definition_writer.py`
sends code by value, and `JobState` holds what a child has received. A "definition" is a function
or a class. A "step" is an object from `base/pickle_steps.py`, which runs code as the pickle is
written or loaded. A "message" is a small pickle for a running process, such as an item in a queue.

This package may import `memory` and `base`.
"""
