"""%nbsafeloader: its help, and what its commands see and show."""

import pytest


@pytest.mark.parametrize(
    "cell", ["{}", "{}  # why", "{};", "{}\npass", "if True:\n    {}", "report = {}"]
)
def test_check_shows_its_report_once_wherever_it_stands(notebook, cell):
    shown = notebook.run(cell.format("%nbsafeloader check ['#', 1]"))
    assert shown.count("All of ['#', 1] can be sent") == 1


@pytest.mark.parametrize("command", "status check replay compare export".split())
def test_each_command_has_help(notebook, command):
    usage, meaning, *_ = notebook.run(f"%nbsafeloader {command} --help").splitlines()
    assert usage.startswith(f"%nbsafeloader {command}") and meaning.strip()


def test_help_may_follow_an_expression(notebook):
    assert notebook.run("%nbsafeloader check loader --help").startswith(
        "%nbsafeloader check [EXPR]"
    )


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


@pytest.mark.parametrize(
    "words", ["--batches 3 loader", "--batches=3 loader", "loader --batches 3  # why"]
)
def test_compare_takes_a_count_and_shows_its_report_once(notebook, words):
    notebook.run("loader = DataLoader(range(20), num_workers=1)")
    assert notebook.run(f"%nbsafeloader compare {words}").count("agree on 3 batches") == 1


@pytest.mark.parametrize("words", ["--batches loader", "--batches 0 loader", "loader --batches"])
def test_compare_refuses_a_bad_count(notebook, words):
    assert "--batches needs a whole number" in notebook.fail(f"%nbsafeloader compare {words}")


@pytest.mark.slow
def test_check_alone_tells_what_a_child_gets_and_many_losses_are_one_notice(new_kernel):
    kernel = new_kernel()
    shown = kernel.run("""
        import textwrap
        textwrap.WIDTH, textwrap.TOKEN = 7, "hunter2"
        textwrap.first = rows = (n for n in ())
        textwrap.second = more_rows = (n for n in ())
        report = %nbsafeloader check
    """)
    not_sent, _, sent = shown.partition("\nSent:")
    assert "textwrap.WIDTH  (7)" in sent and "textwrap.TOKEN" in sent and "hunter2" not in shown
    assert "textwrap.first  (TypeError: cannot pickle 'generator'" in not_sent
    assert "nbsafeloader: " not in shown
    said = kernel.run("""
        names = "WIDTH", "TOKEN", "first", "second"
        arrived = in_worker(lambda: {f"textwrap.{n}" for n in names if hasattr(textwrap, n)})
        assert arrived == {each.name for each in report.sent if each.name.startswith("textwrap.")}
    """)
    _, notice = said.split("nbsafeloader: ")
    assert "(2 in all)" in notice and "textwrap.first" in notice and "textwrap.second" in notice


def test_help(notebook):
    assert "export FILE" in notebook.run("%nbsafeloader")
    notebook.run("assert '--name' in get_ipython().object_inspect_text('%%spawnable')")
