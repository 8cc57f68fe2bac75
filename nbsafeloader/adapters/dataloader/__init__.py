"""torch's DataLoader, and those built on it: warming, grouping, timing and the way back."""

from nbsafeloader.adapters.dataloader.hooks import PATCHES
from nbsafeloader.adapters.dataloader.planning import plan

__all__ = ["PATCHES", "plan"]
