"""%nbsafeloader: its help, and what its commands see and show."""

import pytest


@pytest.mark.parametrize(
    "cell", ["{}", "{}  # why", "{};", "{}\npass", "if True:\n    {}", "report = {}"]
)
def test_check_shows_its_report_once_wherever_it_stands(notebook, cell):
    shown = notebook.run(cell.format("%nbsafeloader check ['#', 1]"))
    assert shown.count("['#', 1] can travel whole") == 1


@pytest.mark.parametrize("command", "status check replay compare export".split())
def test_each_command_has_help(notebook, command):
    usage, meaning, *_ = notebook.run(f"%nbsafeloader {command} --help").splitlines()
    assert usage.startswith(f"%nbsafeloader {command}") and meaning.strip()


def test_help_may_follow_an_expression(notebook):
    assert notebook.run("%nbsafeloader check loader --help").startswith("%nbsafeloader check EXPR")


def test_spawnable_has_help(notebook):
    assert "--name MODULE" in notebook.run("%spawnable --help")


def test_check_in_a_function_looks_at_its_locals(notebook):
    shown = notebook.run("""
        rows = [1, 2]
        def look(rows):
            %nbsafeloader check rows
        look(row for row in range(3))
    """)
    assert "generator" in shown


def test_check_answers_a_bad_expression_in_one_line(notebook):
    error = notebook.fail("%nbsafeloader check 1 / 0")
    assert error == "UsageError: Cannot evaluate 1 / 0: ZeroDivisionError: division by zero"


def test_help(notebook):
    assert "export FILE" in notebook.run("%nbsafeloader")
    notebook.run("assert '--name' in get_ipython().object_inspect_text('%%spawnable')")
