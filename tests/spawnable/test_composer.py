from nbsafeloader.spawnable import composer


def compose(cells, name):
    return composer.compose(
        cells.modules.history, {name: getattr(cells.main, name)}, "file", "Top."
    )


def test_a_file_has_what_is_needed_and_no_more(cells):
    cells.run("import json, math\nfrom os import sep\nSCALE, UNUSED = 2, 3\nprint('ran')")
    cells.run("def helper(x): return math.floor(x) * SCALE\ndef unused(): pass")
    cells.run("def probe(): return helper(1.5)  # why")
    assert compose(cells, "probe").text == (
        '"""Top."""\n\nimport math\n\nSCALE = 2\n\n\n'
        "def helper(x): return math.floor(x) * SCALE\n\n\ndef probe(): return helper(1.5)  # why\n"
    )


def test_a_default_keeps_its_old_meaning_and_a_global_takes_the_new(cells):
    cells.run("K = 1")
    cells.run("def probe(k=K): return k, K", move=True)
    cells.run("K = 2")
    assert cells.imported()["probe"]() == cells.main.probe() == (1, 2)


def test_a_large_value_goes_beside_the_text(cells):
    cells.run("TABLE = list(range(10**4))\ndef probe(): return TABLE[-1]", move=True)
    composed = compose(cells, "probe")
    assert list(composed.dependencies.files) == ["file.TABLE.pkl"] and len(composed.text) < 1000
    assert cells.imported()["probe"]() == 9999


def test_what_cannot_be_written_is_a_problem_by_name(cells):
    cells.run("rows = (n for n in ())\ndef probe(): return next(rows)")
    assert list(compose(cells, "probe").problems) == ["rows"]
