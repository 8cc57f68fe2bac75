from nbsafeloader.processes.child.streams import OutputLimiter


def test_a_flood_is_cut_at_a_line_with_one_notice():
    limiter = OutputLimiter()
    shown = "".join(limiter.admit(("x" * 99 + "\n") * 500) for _ in range(10))
    *lines, notice = shown.splitlines()
    assert set(lines) == {"x" * 99} and 1000 < len(lines) < 2000 and "some is hidden" in notice
