"""The DataLoader: its hooks, a group of workers, the worker's loop, a batch's way home."""
