"""Follow the panel's worker count on three datasets, and see what it gains."""

import time
import warnings

from torch.utils.data import DataLoader

import nbsafeloader


def sleeping(_indices):
    time.sleep(0.08)


def computing(_indices):
    sum(number * number for number in range(10**6))


def fast(_indices):
    pass


def epoch(read, length, workers):
    context = nbsafeloader.get_context()
    loader = DataLoader(
        range(length), num_workers=workers, collate_fn=read, multiprocessing_context=context
    )
    began = time.perf_counter()
    for _ in loader:
        time.sleep(0 if read is fast else 0.01)  # the training step
    return time.perf_counter() - began, nbsafeloader.workers()[-1].of_loader


def best_of_three(*arguments):
    return min((epoch(*arguments) for _ in range(3)), key=lambda run: run[0])


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # torch's, about more workers than cores
    nbsafeloader.install()
    for read, length in (sleeping, 64), (computing, 64), (fast, 5000):
        workers, is_last = 1, False
        while True:
            seconds, figures = best_of_three(read, length, workers)
            print(f"{read.__name__}, {workers} workers: {seconds:.2f} s. {figures.advice}")
            if is_last:
                break
            is_last = figures.best_workers == workers  # try more all the same
            workers = 2 * workers if is_last else figures.best_workers
