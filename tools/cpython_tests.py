"""Run CPython's own test_multiprocessing_spawn with the shim installed.

It needs a Python that has its `test` package, such as Debian's with libpython3-testsuite.
"""

import unittest

import nbsafeloader

if __name__ == "__main__":
    nbsafeloader.install()
    unittest.main("test.test_multiprocessing_spawn", verbosity=2)
