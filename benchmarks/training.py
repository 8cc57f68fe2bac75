"""The code of the busy notebook. It sits in a file, so that stock spawn can run it at all."""

import multiprocessing

import pandas as pd
import torch
from torchvision.transforms import v2

LIBRARIES = ["pandas", "torchvision.transforms.v2"]
LABELS = pd.DataFrame([(f"{n}.jpg", n % 10) for n in range(20_000)], columns=["file", "label"])
AUGMENT = v2.Compose([v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])


class Thumbnails(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return thumbnail(index), int(LABELS.label.iloc[index])


def thumbnail(_index):
    return AUGMENT(torch.zeros(3, 16, 16, dtype=torch.uint8))


def brightness(index):
    return float(thumbnail(index).mean())


def new_loader(context, workers=4):
    return torch.utils.data.DataLoader(
        Thumbnails(), 4, num_workers=workers, multiprocessing_context=context
    )


def new_model():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 10))


def fit(model, loader):
    for images, labels in loader:
        torch.nn.functional.cross_entropy(model(images), labels).backward()


def train_rank(_rank):
    fit(new_model(), new_loader(multiprocessing.get_context(), workers=1))


def run_ranks(context, work=brightness):
    method = context.get_start_method()
    torch.multiprocessing.start_processes(work, nprocs=2, start_method=method)


def run_pool(context):
    with context.Pool(2) as pool:
        pool.map(brightness, range(4))
