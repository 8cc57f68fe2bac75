"""The reducer for OpenCV's CLAHE, which has no pickle but shows all its settings."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for


@reducer_for("cv2:CLAHE")
def reduce_clahe(clahe: Any, _destination: Destination) -> Reduced:
    return _rebuild_clahe, (clahe.getClipLimit(), clahe.getTilesGridSize())


def _rebuild_clahe(clip_limit: float, grid: tuple[int, int]) -> Any:
    import cv2

    return cv2.createCLAHE(clip_limit, grid)
