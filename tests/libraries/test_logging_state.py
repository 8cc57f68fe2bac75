"""The loggers of libraries, in a real child."""

import pytest

pytestmark = pytest.mark.no_torch

LIBRARY = """
import logging
lines, log = [], logging.getLogger(__name__)
class Keep(logging.Handler):
    def emit(self, record): lines.append(self.format(record))
def speak():
    set_up(); lines.clear(); log.warning("hello")
    return lines, log.propagate, len(log.handlers)
"""


@pytest.fixture
def library(notebook, request):
    def install(source="log.addHandler(Keep())\nset_up = int"):
        name = "talker_" + "".join(filter(str.isalnum, request.node.name))
        notebook.install(name, LIBRARY + source)
        notebook.run(f"import logging, {name} as talker")

    return install


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("propagate = False", (["hello"], False, 1)),
        ("addFilter(lambda record: False)", ([], True, 1)),
        ("addHandler(talker.Keep())", (["hello", "hello"], True, 2)),
        ("handlers.clear()", ([], True, 0)),
        ("handlers[0].setLevel(50)", ([], True, 1)),
        ("handlers[0].addFilter(logging.Filter('other'))", ([], True, 1)),
        ("handlers[0].setFormatter(logging.Formatter('%(msg)s!'))", (["hello!"], True, 1)),
    ],
    ids=["propagate", "filter", "added", "removed", "level", "its filter", "formatter"],
)
def test_a_change_to_a_librarys_logger_arrives(notebook, library, change, expected):
    library()
    notebook.run(f"""
        logging.getLogger(talker.__name__).{change}
        assert in_child(talker.speak) == in_prepared_child(talker.speak) == {expected}
    """)


def test_a_log_file_gets_each_line_once_and_the_librarys_handler_stays_itself(notebook, library):
    library("log.addHandler(own := Keep())\nset_up = int")
    notebook.run("""
        talker.log.addHandler(logging.FileHandler("log", "w"))
        talker.speak()
        assert in_child(lambda: talker.speak() and talker.log.handlers[0] is talker.own)
        talker.log.handlers.pop().close()
        assert open("log").read().split() == ["hello", "hello"]
    """)


@pytest.mark.parametrize(
    "guarded",
    ["log.addHandler(Keep()); _ready = True", "log.addHandler(_ready := Keep())"],
    ids=["flag", "handler"],
)
def test_a_handler_that_the_library_adds_at_first_use_is_there_once(notebook, library, guarded):
    library(f"_ready = None\ndef set_up():\n global _ready\n if not _ready: {guarded}")
    notebook.run("assert talker.speak() == in_child(talker.speak) == (['hello'], True, 1)")


def test_a_handler_that_cannot_be_sent_leaves_the_librarys_own_with_a_notice(notebook, library):
    library()
    printed = notebook.run("""
        talker.log.addHandler(mine := logging.NullHandler())
        mine.rows = (n for n in [1])
        assert in_child(talker.speak) == (["hello"], True, 1)
    """)
    _, notice = printed.split("nbsafeloader: ")
    assert "handlers of the logger" in notice and "on_child_start" in notice


def test_a_level_that_is_reset_to_the_default_arrives(notebook, library):
    library("log.addHandler(Keep()); log.setLevel(50); log.disabled = True\nset_up = int")
    notebook.run("""
        talker.log.setLevel(logging.NOTSET)
        talker.log.disabled = False
        assert in_child(talker.speak) == in_prepared_child(talker.speak) == (["hello"], True, 1)
    """)
