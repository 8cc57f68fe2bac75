"""Run a dataset in the notebook, and leave the notebook as a worker process would have left it.

The fallback, compare() and replay all do so through `worker.SimulatedWorker`.
"""
