"""A module of the user's that holds a handle is imported, and the notebook's values laid over it."""

import pytest

pytestmark = pytest.mark.no_torch


def test_settings_beside_a_handle_arrive(notebook):
    notebook.write(
        "service.py",
        """
        class Client:
            def __init__(self): self.rows, self.timeout, self.verbose = (n for n in [7]), 1, False
        client, options = Client(), {"io": {"rows": (n for n in [8]), "size": 1}}
        def look():
            io = options["io"]
            return next(client.rows), client.timeout, client.verbose, next(io["rows"]), io["size"]
        """,
    )
    notebook.run("""
        import service
        service.client.timeout, service.client.verbose, service.options["io"]["size"] = 18, True, 64
        assert in_child(service.look) == in_prepared_child(service.look) == (7, 18, True, 8, 64)
    """)


def test_a_flag_stays_behind_with_the_handle_that_it_guards(notebook):
    notebook.write(
        "lazy.py",
        """
        _started, _rows, size = False, None, 1
        class Reader:
            def __init__(self): self.is_open, self.rows = False, None
            def read(self):
                if not self.is_open:
                    self.rows, self.is_open = (n for n in range(9)), True
                return next(self.rows)
        reader = Reader()
        def _start():
            global _started, _rows
            _rows, _started = (n for n in range(9)), True
        def look():
            if not _started: _start()
            return next(_rows), reader.read(), size
        """,
    )
    notebook.run("""
        import lazy
        lazy.look(); lazy.size = 2
        assert in_child(lazy.look) == in_prepared_child(lazy.look) == (0, 0, 2)
    """)
