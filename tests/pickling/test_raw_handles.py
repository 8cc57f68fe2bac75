"""Descriptors and pointers that the user's code keeps as numbers."""

import pytest

pytestmark = pytest.mark.no_torch


@pytest.fixture
def notebook(notebook):
    notebook.run("""
        pathlib.Path("rows").write_bytes(b"0123456789")
        def run(target, *args):
            child = mp.Process(target=target, args=args)
            child.start(); child.join()
            assert child.exitcode == 0
    """)
    return notebook


def test_a_descriptor_for_reading_has_an_offset_for_each_child(notebook):
    notebook.run("""
        class Store:
            def __init__(self):
                self.fd, self.size = os.open("rows", os.O_RDONLY), 0
                self.size = self.fd + 0
        store, table = Store(), {name: os.open(name, os.O_RDONLY) for name in ["rows"]}
        os.read(store.fd, 2)
        def check(given, size):
            assert tuple(os.read(each, 2) for each in (given.fd, table["rows"])) == (b"23", b"01")
            assert given.size == size
            os.close(given.fd)
        for _ in range(2): run(check, store, store.size)
        check(store, store.size)
        os.close(table["rows"])
    """)


def test_a_descriptor_is_recognised_by_its_use_and_in_a_cache(notebook):
    notebook.run("""
        import functools
        class Given:
            def __init__(self, source): self.source = source
            def read(self): return os.read(self.source, 2)
        @functools.cache
        def shard(): return os.open("rows", os.O_RDONLY)
    """)
    notebook.run("""
        given = Given(shard())
        def check(): assert given.read() == os.read(shard(), 2) == b"01"
        run(check)
        os.close(shard())
    """)


def test_a_descriptor_for_writing_is_shared(notebook):
    notebook.run("""
        log = os.open("log", os.O_WRONLY | os.O_CREAT)
        for word in (b"one ", b"two "): run(lambda: os.write(log, word))
        os.write(log, b"three"); os.close(log)
        assert pathlib.Path("log").read_text() == "one two three"
    """)


def test_the_address_of_a_buffer_beside_it_leads_to_the_copy(notebook):
    notebook.run("""
        import ctypes
        buffer = ctypes.create_string_buffer(b"tea", 4096)
        pointer = ctypes.addressof(buffer)
        if pointer > 2**32:  # a lower one passes for a number
            assert in_prepared_child(lambda: ctypes.string_at(pointer)) == b"tea"
    """)


def test_any_other_raw_handle_is_refused_by_name(notebook):
    notebook.run("""
        import ctypes
        reading, writing = os.pipe()
        buffer = ctypes.create_string_buffer(4096)
        pointer = ctypes.addressof(buffer) + 8
    """)
    assert "writing is of type int" in notebook.fail("in_prepared_child(lambda: writing + 0)")
    if "True" in notebook.run("print(pointer > 2**32)"):
        assert "an address" in notebook.fail("in_prepared_child(lambda: pointer + 0)")
    notebook.run("os.close(reading); os.close(writing)")
