"""What pickle would lose of an instance: attributes that a hook drops, and a shared __dict__."""

import pytest

pytestmark = pytest.mark.no_torch


def test_what_the_user_put_on_a_librarys_instance_arrives(notebook):
    notebook.run("""
        install("forgetful", '''if True:
            import threading
            class Table:
                def __init__(self): self.limit, self.opened, self.lock = 1, False, None
                def __reduce__(self): return Table, ()
                def open(self): self.opened, self.lock = True, threading.Thread()
            def index(table): table._index, table.reader = "stale", threading.Thread()
        ''')
        import collections, forgetful, random
        table, counts, dice = forgetful.Table(), collections.Counter("aab"), random.Random(1)
        table.open(), forgetful.index(table)
        table.limit, table._split, table.scale = 5, "train", lambda x: 2 * x
        for thing in (table, counts, dice):
            setattr(thing, "LABEL".lower(), "kept")
    """)
    notebook.run("""
        def look():
            found = dict(vars(table))
            return found.pop("scale")(2), found, [vars(each)["label"] for each in (counts, dice)]
        rest = dict(limit=5, opened=False, lock=None, _split="train", label="kept")
        assert in_child(look) == in_prepared_child(look) == (4, rest, ["kept", "kept"])
    """)


def test_a_dict_that_is_also_an_instances_stays_one(notebook):
    notebook.run("""
        import argparse
        class Options(dict):
            def __init__(self): self.__dict__ = self
        class Borg:
            shared = {}
            def __init__(self): self.__dict__ = self.shared
        arguments, options, borgs = argparse.Namespace(size=1), Options(), [Borg() for _ in range(3)]
        settings = vars(arguments)
        def edit():
            settings["size"], options["rate"], borgs[0].name = 2, 3, "one"
            return arguments.size, options.rate, borgs[2].name, Borg().name
        same_in_child(edit)
    """)


def test_a_pointer_kept_as_an_integer_is_refused_when_it_is_used(notebook):
    notebook.run("""
        import ctypes
        memory = ctypes.create_string_buffer(b"scan", 4096)
        class Reader:
            def __init__(self): self.pointer, self.size = ctypes.addressof(memory), 2**40
            def read(self): return ctypes.string_at(self.pointer)
        class Keyed:
            def __init__(self): self.key = id(self)
        reader, keyed = Reader(), Keyed()
        same_in_child(lambda: (reader.size, keyed.key))
    """)
    if notebook.run("print(reader.pointer < 2**32)").strip() == "True":
        pytest.skip("this Python's heap lies among ordinary numbers")
    error = notebook.fail("in_child(lambda: reader.read())")
    assert "reader.pointer is of type int" in error and "address" in error


def test_a_pointer_that_is_stored_in_a_structure_is_named(notebook):
    error = notebook.fail("""
        import ctypes
        class Argument(ctypes.Union):
            _fields_ = [("handle", ctypes.c_void_p)]
        class Video: pass
        video = Video()
        video.handle = ctypes.c_void_p(8)
        def call(given):
            argument = Argument()
            argument.handle = given
        in_child(lambda: call(video.handle))
    """)
    assert "video.handle is of type c_void_p" in error
