"""What children print reaches the cell."""


def test_output_comes_in_whole_lines_and_a_bar_stays_in_place(notebook):
    printed = notebook.run("""
        def chatter(index):
            for n in range(200):
                print("worker", index, "line", n, flush=True)
        values(Calls(chatter));
    """)
    assert sorted(printed.splitlines()) == sorted(
        f"worker {index} line {n}" for index in (0, 1) for n in range(200)
    )
    bar = "in_worker(lambda: [print(f'\\r{n}/3', end='', flush=True) for n in range(3)]);"
    assert notebook.run(bar) == "\r0/3\r1/3\r2/3"


def test_a_flood_is_cut_short(notebook):
    printed = notebook.run(
        "assert in_worker(lambda: len([print(n) for n in range(10**5)])) == 10**5"
    )
    assert printed.startswith("0\n1\n") and "some is hidden" in printed and len(printed) < 100_000
