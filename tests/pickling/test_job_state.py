"""Tokens make a class or function the same one in every process."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

from nbsafeloader.pickling.job_state import DefinitionTokens


def test_threads_agree_on_a_token():
    known, interval = DefinitionTokens(), sys.getswitchinterval()
    classes = [type("Row", (), {}) for _ in range(500)]
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            first, *others = threads.map(lambda _: list(map(known.token_of, classes)), range(4))
    finally:
        sys.setswitchinterval(interval)
    assert others == [first] * 3 and list(map(known.get, first)) == classes


def test_a_token_keeps_nothing_alive():
    known, cls = DefinitionTokens(), type("Row", (), {})
    token, watched = known.token_of(cls), weakref.ref(cls)
    del cls
    gc.collect()
    assert watched() is None and known.get(token) is None
