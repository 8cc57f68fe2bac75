import functools

from nbsafeloader.processes.parent.set_up import key_of


def start(worker, seed=0, backend="plain"):
    print(worker, seed, backend)


def with_switch(is_on):
    return lambda worker: print(is_on)


def test_the_same_code_with_another_number_is_the_same_set_up():
    assert key_of(functools.partial(start, seed=1)) == key_of(functools.partial(start, seed=2))
    assert key_of(with_switch(True)) == key_of(with_switch(True))


def test_other_code_or_another_option_is_another_set_up():
    functions = [None, start, print, len, with_switch(True), with_switch(False)]
    functions += [functools.partial(start, backend=name) for name in ("fast", "exact")]
    assert len({*map(key_of, functions)}) == len(functions)
