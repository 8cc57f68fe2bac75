import functools

from nbsafeloader.processes.parent.reuse_pool import worker_init_key


def start(worker, seed=0, backend="plain"):
    print(worker, seed, backend)


def with_switch(is_on):
    return lambda worker: print(is_on)


def test_the_same_code_with_another_number_has_the_same_init_key():
    assert worker_init_key(functools.partial(start, seed=1)) == worker_init_key(
        functools.partial(start, seed=2)
    )
    assert worker_init_key(with_switch(True)) == worker_init_key(with_switch(True))


def test_other_code_or_another_option_has_another_init_key():
    functions = [None, start, print, len, with_switch(True), with_switch(False)]
    functions += [functools.partial(start, backend=name) for name in ("fast", "exact")]
    assert len({*map(worker_init_key, functions)}) == len(functions)
