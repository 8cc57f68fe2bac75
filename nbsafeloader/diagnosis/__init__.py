"""Tools that a user calls in the notebook, to find out what workers get and what they do.

- `check` pickles a value as for a worker, or lists the changes to libraries. It starts no worker.
- `compare` loads a few batches in real workers and in the notebook (`loader_runs`), and finds the
  differences (`batch_diff`).
- `replay` repeats in the notebook the sample that last raised in a worker.

`reports` has what `check` and `compare` return. This package may import `distributed`, `loaders`
and the packages below those.
"""
