"""OpenCV's CLAHE."""

from __future__ import annotations

from typing import Any

from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import reduces


@reduces("cv2:CLAHE")
def reduce_clahe(clahe: Any, _destination: Destination) -> Reduced:
    return _create, (clahe.getClipLimit(), clahe.getTilesGridSize())


def _create(clip_limit: float, grid: tuple[int, int]) -> Any:
    import cv2

    return cv2.createCLAHE(clip_limit, grid)
