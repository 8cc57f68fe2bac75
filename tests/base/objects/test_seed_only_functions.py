import ctypes
import functools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from nbsafeloader.base.objects import random_seeds

SEEDS, ACTIONS = [3, 4], [0] * 99 + [os.getpid]
utils = ctypes


def as_torch_advises(worker):
    seed = torch.initial_seed() % 2**32
    np.random.seed(seed)
    random.seed(seed)


def with_an_import(worker, base=5):
    import numpy

    numpy.random.seed(int(numpy.random.get_state()[1][0]) + worker + base)


def with_another_import(worker):
    import utils

    utils.seed(worker)


def with_an_assignment(worker):
    get_worker_info().seed = worker


def closing_over(value):
    return lambda worker: value.seed(worker)


@pytest.mark.parametrize(
    "function",
    [
        as_torch_advises,
        functools.partial(with_an_import, base=6),
        lambda worker: torch.manual_seed(SEEDS[get_worker_info().id]),
        lambda worker: as_torch_advises(torch.utils.data.get_worker_info().seed),
        closing_over(random),
    ],
)
def test_functions_that_only_seed(function):
    assert random_seeds.only_seeds_global_generators(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda worker: torch.set_flush_denormal(True),
        lambda worker: (as_torch_advises(worker), print(worker)),
        lambda worker: utils.seed(worker),
        lambda worker: ACTIONS[99](),
        lambda worker: (lambda: os.nice(1))(),
        lambda worker: with_another_import(worker),
        functools.partial(with_an_import, base=object()),
        with_an_assignment,
        closing_over(ctypes),
        torch.set_num_threads,
        os.path.exists,
    ],
)
def test_functions_that_may_do_more_than_seed(function):
    assert not random_seeds.only_seeds_global_generators(function)
