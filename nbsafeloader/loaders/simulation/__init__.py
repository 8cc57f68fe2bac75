"""Runs a dataset in the notebook's process, yet leaves the notebook as a real worker would.

The fallback, `compare()` and replay all do so through `simulated_worker.SimulatedWorker`. Start
there. `worker_objects` gives the worker its version of each object, in one of three ways:

- Copied: most data, once (`copier`, `array_copies`).
- Switched: the object stays the same one, but holds the worker's contents while the worker runs
  (`switched_state`). This is for code, settings, and objects that others may refer to.
- Shared with the notebook: what cannot be copied, such as a native handle, and what must stay
  consistent with it (`shared_objects`).

This package imports nothing from the rest of `loaders`, nor from `processes`.
"""
