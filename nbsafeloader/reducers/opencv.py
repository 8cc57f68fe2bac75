"""OpenCV's CLAHE."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for


@reducer_for("cv2:CLAHE")
def reduce_clahe(clahe: Any, _destination: Destination) -> Reduced:
    return _create, (clahe.getClipLimit(), clahe.getTilesGridSize())


def _create(clip_limit: float, grid: tuple[int, int]) -> Any:
    import cv2

    return cv2.createCLAHE(clip_limit, grid)
