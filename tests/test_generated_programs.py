"""A few generated programs, and the tool that makes them. `nox -s generated` runs thousands."""

import sys
from dataclasses import replace

import pytest
from generated import judging, rendering, running, shrinking
from generated.idioms import IDIOMS
from generated.idioms.idiom import Place
from generated.judging import Finding, Verdict
from generated.programs import Access, Part, Program, Step, generate
from generated.values import PLAIN, VALUES

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it compares with fork")
FEW = [program for program in map(generate, range(32)) if not program.needs_numpy]


@needs_linux
@pytest.mark.integration
def test_programs_give_what_they_do_under_fork():
    ordered = sorted(FEW, key=lambda program: (program.may_retire, program.workers))
    findings, outcomes = judging.examine(ordered, batch_size=8)
    failures = [str(each) for each in findings if each.verdict.is_failure]
    assert not failures, "\n".join(failures)
    assert any(outcome.reused_epochs for outcome in outcomes["reuse"].values())


def part_with(idiom, steps=(), place=Place.LIBRARY, value=PLAIN):
    return Part("a", IDIOMS[idiom], place, "a", Access.IMPORT, value, False, tuple(steps))


def with_every_change(idiom):
    changes = [*idiom.changes, *idiom.cell_changes, None]
    steps = [Step(1, change, 2 + n) for n, change in enumerate(changes)]
    steps += [Step(0, change, 50 + n, in_workers=True) for n, change in enumerate(idiom.changes)]
    return part_with(idiom.name, steps, idiom.places[-1])


@needs_linux
@pytest.mark.slow
def test_fork_passes_with_every_idiom_and_value_unless_it_repeats_random_numbers():
    parts = [*map(with_every_change, IDIOMS.values())]
    parts += [part_with("settings.class_attribute", value=kind) for kind in VALUES]
    parts += [part_with("generators.unseeded")]
    programs = [Program(seed, (part,), Place.CELL) for seed, part in enumerate(parts)]
    findings, _ = judging.examine(programs, ["plain fork"], len(programs))
    assert [(each.program, each.verdict) for each in findings] == [(programs[-1], Verdict.REPEATS)]


def outcome(words, **more):
    """Each word is what a worker gave in one epoch."""
    texts = [word.replace("!", "raises KeyError") for word in words.split()]
    return running.Outcome({"a": {(epoch, 0, 0): t for epoch, t in enumerate(texts)}}, **more)


@pytest.mark.parametrize(
    ("fork", "fork_again", "stock", "ours", "verdict"),
    [
        ("1 2", "1 2", "1 1", outcome("1 2"), None),
        ("1 2", "1 2", "1 2", outcome("1 1"), Verdict.HARM),
        ("1 2", "1 2", "1 1", outcome("1 1"), Verdict.SILENT),
        ("1 2", "1 2", "1 2", outcome("1 !"), Verdict.NOISE),
        ("1 2", "1 2", "1 !", outcome("1 !"), Verdict.ERROR),
        ("1 2", "1 2", "1 1", outcome("3 !"), Verdict.HARM),
        ("1 2", "1 2", "1 2", outcome("", error="died"), Verdict.NOISE),
        ("1 2", "1 2", "1 2", outcome("1 2", notices=["lib_p0a.x"]), Verdict.NOISE),
        ("1 2", "1 2", "1 1", outcome("1 1", notices=["lib_p0a.x"]), Verdict.NOTICE),
        ("1 2", "1 2", "1 1", outcome("1 1", notices=["lib_p0b.x"]), Verdict.SILENT),
        ("1 1", "2 2", "3 4", outcome("5 6"), None),
        ("1 1", "2 2", "3 4", outcome("5 5"), Verdict.REPEATS),
        ("1 1", "2 2", "3 3", outcome("5 5"), None),
        ("1 1", "2 2", "3 3", outcome("5 6"), Verdict.HARM),
        ("1 7", "2 7", "3 4", outcome("5 6"), Verdict.SILENT),
    ],
)
def test_verdicts(fork, fork_again, stock, ours, verdict):
    part = part_with("generators.unseeded")
    program = Program(0, (part,), Place.MODULE)
    found = judging.judge(program, part, ours, *map(outcome, (fork, fork_again, stock)))
    assert (found and found[0]) == verdict


def test_a_failure_shrinks_to_the_step_that_causes_it():
    cause = Step(2, "set_option($value)", 5)
    steps = [Step(0, None, 3), Step(1, "option = $value", 4, in_workers=True), cause]
    guilty = replace(
        part_with("settings.global", steps, Place.PACKAGE, "path"), starts_as_none=True
    )
    program = Program(0, (guilty, replace(part_with("flags.switch"), letter="b")), Place.CELL)

    def examine(programs, _ways):
        return [
            Finding(each, part, "fork", Verdict.SILENT, "")
            for each in programs
            for part in each.parts
            if any(step.change == cause.change for step in part.steps)
        ], {}

    [smallest] = shrinking.shrink(examine([program], None)[0], examine)
    least = part_with("settings.global", [replace(cause, epoch=0)])
    assert replace(smallest.program, variant=0) == Program(0, (least,), Place.MODULE, epochs=1)
    assert ".set_option(5)" in str(rendering.render(smallest.program))
