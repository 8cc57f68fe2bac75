"""Judge what we gave by what fork and stock spawn gave.

Where those two agree, we must give that, with no error and no notice. Elsewhere we must give what
fork does, or else be loud. The exception is a random draw that nobody seeded, which is known by
differing between two runs of fork. Two such draws are equal only if they are under both of those.
"""

import enum
import itertools
import textwrap
from dataclasses import dataclass, replace

from . import running
from .programs import Part, Program
from .rendering import render
from .running import NOTEBOOK

COMMAND = "python -m tests.support.generated"


class Verdict(enum.Enum):
    """The worst comes first."""

    HARM = "a silent difference, where fork and stock spawn agree"
    REPEATS = "random numbers that nobody seeded repeat"
    SILENT = "a silent difference from fork, where stock spawn differs too"
    NOISE = "an error or a notice, where fork and stock spawn agree"
    ERROR = "an error, where stock spawn differs from fork too"
    NOTICE = "a notice, where stock spawn differs from fork too"

    @property
    def is_failure(self):
        return self not in (Verdict.ERROR, Verdict.NOTICE)


@dataclass(frozen=True)
class Finding:
    program: Program
    part: Part
    way: str
    verdict: Verdict
    evidence: str

    def __str__(self):
        program, part = replace(self.program, variant=0), self.part
        evidence = self.evidence.replace(self.program.tag, program.tag)
        return (
            f"\n## {part.idiom.name}, in {part.place.value} ({self.way}): {self.verdict.value}\n\n"
            f"{COMMAND} --seed {program.seed} --count 1\n\n"
            + textwrap.indent(f"{render(program)}\n{evidence}", "    ")
        )


class BadIdiomError(Exception):
    """The fault is in a generated program, and not in nbsafeloader."""


def examine(programs, ways=running.MODES, batch_size=1):
    """The findings, and each way's outcomes. The programs share one notebook for each way."""
    batches = [programs[at : at + batch_size] for at in range(0, len(programs), batch_size)]
    # These keep nothing from one epoch to the next, so no program can hide another's fault.
    references = [running.run([programs], way) for way in ("plain fork",) * 2 + ("stock spawn",)]
    outcomes = {way: running.run(batches, way) for way in ways}
    findings = [
        Finding(program, part, way, *found)
        for way in ways
        for program in programs
        for part in program.parts
        if (
            found := judge(program, part, outcomes[way][program], *(r[program] for r in references))
        )
    ]
    return findings, outcomes


def judge(program, part, ours, fork, fork_again, stock):
    """The worst verdict on one part with its evidence, or None. The last four are Outcomes."""
    got, wanted, again, spawned = (
        outcome.samples[part.letter] for outcome in (ours, fork, fork_again, stock)
    )
    unseeded = [at for at in wanted if wanted[at] != again.get(at)]
    if (
        fork.error
        or any(map(_is_error, wanted.values()))
        or (unseeded and not part.idiom.is_random)
    ):
        raise BadIdiomError(f"{part.idiom.name}, seed {program.seed}: {fork.error or wanted}")

    def agree(at):
        return not _is_error(spawned.get(at)) if at in unseeded else spawned.get(at) == wanted[at]

    if ours.error:
        is_stock_right = stock.samples == fork.samples or (
            len(program.parts) == 1 and all(map(agree, wanted))
        )
        return Verdict.NOISE if is_stock_right else Verdict.ERROR, ours.error
    found = []
    for at in wanted:
        if _is_error(got[at]):
            verdict = Verdict.NOISE if agree(at) else Verdict.ERROR
        elif at not in unseeded and got[at] != wanted[at]:
            verdict = Verdict.HARM if agree(at) else Verdict.SILENT
        else:
            continue
        gave = f"fork         {wanted[at]}\nstock spawn  {spawned.get(at, 'fails')}"
        found.append((verdict, f"In {_where(at)}:\n{gave}\nwe           {got[at]}"))
    draws = [at for at in unseeded if at[1] != NOTEBOOK and not _is_error(got[at])]
    # Stock spawn copies what the dataset holds, as fork does, unless another part stops it.
    has_started = any(at[1] != NOTEBOOK for at in spawned)
    in_stock = spawned if has_started else wanted if part.idiom.held else {}
    found += _judge_draws(draws, got, wanted, in_stock)
    if notices := [text for text in ours.notices if _concerns(text, program, part)]:
        found = [each for each in found if each[0] in (Verdict.HARM, Verdict.NOISE)]
        verdict = Verdict.NOISE if found or all(map(agree, wanted)) else Verdict.NOTICE
        return verdict, "\n".join([*notices, *(evidence for _, evidence in found[:1])])
    return min(found, key=lambda each: list(Verdict).index(each[0]), default=None)


def _judge_draws(draws, got, wanted, spawned):
    for one, other in itertools.combinations(draws, 2):
        repeats_in_stock = not _is_error(spawned.get(one)) and spawned[one] == spawned.get(other)
        must_repeat = wanted[one] == wanted[other] and repeats_in_stock
        both = f"In {_where(one)} and in {_where(other)}"
        if must_repeat and got[one] != got[other]:
            yield Verdict.HARM, f"{both}, fork draws one number, as does stock spawn. We draw two."
        elif got[one] == got[other] and not must_repeat:
            how = "too" if wanted[one] == wanted[other] else "not"
            yield Verdict.REPEATS, f"{both}, we draw {got[one]}. Fork does {how}."


def _concerns(notice, program, part):
    """One that names no part is about them all."""
    is_about_one = any(f"_{program.tag}{letter}" in notice for letter in "abc")
    return not is_about_one or any(f"_{program.tag}{x}" in notice for x in (part.home, part.letter))


def _is_error(sample):
    return sample is None or sample.startswith("raises ")


def _where(at):
    epoch, reader, index = at
    if reader == NOTEBOOK:
        return f"the preview before epoch {epoch}"
    return f"sample {index} of worker {reader} in epoch {epoch}"
