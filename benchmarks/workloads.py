"""The datasets. They sit in a file, so that stock spawn can run them at all."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image


class Rows:
    def __init__(self, megabytes):
        self.table = np.ones((64, megabytes * 4096), "float32")

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return torch.tensor(self.table[index, ::1024].sum())


class Listed:
    def __init__(self, make, count):
        self.rows = [*map(make, range(count))]

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return len(self.rows[index])


def file_and_label(number):
    return f"train/{number % 1000:09}/{number:09}.jpeg", number % 1000


def annotation(number):
    outline = [float(number + step) for step in range(24)]
    return {"id": number, "box": [number / 2, number / 4, 8.0, 8.0], "outlines": [outline]}


class Repeated:
    def __init__(self, item, length):
        self.item, self.length = item, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.item


class Photos:
    """Decodes a JPEG, then crops, resizes, flips and normalises it."""

    def __init__(self):
        random = np.random.default_rng(0)
        self.files = [Path(f"{number}.jpg").resolve() for number in range(32)]
        for file in self.files:
            coarse = Image.fromarray(random.integers(0, 255, (48, 64, 3), "uint8"))
            coarse.resize((640, 480), Image.BICUBIC).save(file, quality=90)

    def __len__(self):
        return 640

    def __getitem__(self, index):
        left, top, flip = (int(torch.randint(limit, ())) for limit in (240, 80, 2))
        with Image.open(self.files[index % len(self.files)]) as image:
            crop = image.resize((224, 224), Image.BILINEAR, (left, top, left + 400, top + 400))
        pixels = torch.from_numpy(np.array(crop)).permute(2, 0, 1).float()
        return ((pixels.flip(2) if flip else pixels) - 128) / 64, index


@dataclass(frozen=True)
class Workload:
    dataset: object
    workers: int
    batch_size: int = 4


WORKLOADS = {
    "start": Workload(lambda: Rows(1), 4),
    "gigabyte": Workload(lambda: Rows(1024), 4),
    "files": Workload(lambda: Listed(file_and_label, 1_280_000), 4),
    "annotations": Workload(lambda: Listed(annotation, 300_000), 4),
    "rate": Workload(lambda: Repeated({key: torch.arange(128) for key in "abcd"}, 6000), 2),
    "images": Workload(lambda: Repeated((torch.ones(8, 3, 224, 224), 0), 300), 2),
    "photos": Workload(Photos, 2, batch_size=16),
}
