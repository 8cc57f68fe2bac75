"""Run generated programs under fork, stock spawn and our warm modes, and print what differs."""

import argparse
import collections
import concurrent.futures
import itertools
import os
import re
import secrets
import sys

from . import judging, running, shrinking
from .idioms import IDIOMS
from .judging import Verdict
from .programs import generate

_PER_NOTEBOOK, _SHRUNK_TOGETHER = 80, 10
_NOT_ALONE = "\n\nThis did not happen with workers of its own. Look for its cause with --batch 1."


def main():
    options = _options()
    print(f"{options.count} programs from --seed {options.seed}", flush=True)
    programs = _programs(options.seed, options.count, options.idioms)
    findings, reused = [], 0

    def examine(some, ways=options.ways):
        return judging.examine(some, ways, options.batch)

    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        for found, outcomes in pool.map(examine, _by_notebook(programs)):
            findings += found
            reused += sum(each.reused_epochs for each in outcomes.get("reuse", {}).values())
        _print_counts(programs, findings, reused if "reuse" in options.ways else None)
        chosen = _one_of_each_kind(findings, options.loud)[: options.shrink]
        chosen.sort(key=lambda each: (each.way, each.part.needs_numpy, each.part.idiom.name))
        shares = [
            chosen[at : at + _SHRUNK_TOGETHER] for at in range(0, len(chosen), _SHRUNK_TOGETHER)
        ]
        for texts in pool.map(
            lambda share: [*_confirmed(shrinking.shrink(share, examine))], shares
        ):
            print(*texts, sep="\n", flush=True)
    return any(each.verdict.is_failure for each in findings)


def _options():
    parser = argparse.ArgumentParser(judging.COMMAND, description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=secrets.randbelow(10**9), help="the first program's")
    add("--count", type=int, default=100, help="how many programs")
    add("--idioms", default="", metavar="REGEX", help="keep only the parts whose idiom matches")
    add("--ways", nargs="+", default=running.MODES, choices=[*running.MODES, "plain fork"])
    add("--batch", type=int, default=8, help="how many programs share an epoch's workers")
    add("--shrink", type=int, default=10, metavar="N", help="shrink and print N kinds of failure")
    add("--loud", action="store_true", help="shrink the errors and notices that pass, too")
    add("--jobs", type=int, default=os.cpu_count(), help="how many notebooks run side by side")
    options = parser.parse_args()
    if not any(re.search(options.idioms, name) for name in IDIOMS):
        parser.error(f"no idiom matches {options.idioms!r}. They are: {', '.join(IDIOMS)}")
    if options.seed < 0 or min(options.count, options.batch, options.jobs) < 1:
        parser.error("--count, --batch and --jobs must be positive, and --seed not negative")
    return options


def _programs(seed, count, pattern):
    every = map(generate, itertools.count(seed))
    matching = (each.only(lambda part: re.search(pattern, part.idiom.name)) for each in every)
    return list(itertools.islice((each for each in matching if each.parts), count))


def _by_notebook(programs):
    """Like goes with like: NumPy is slow to import, and a retired interpreter hides leftovers."""
    ordered = sorted(programs, key=lambda each: (each.needs_numpy, each.may_retire, each.workers))
    return [ordered[at : at + _PER_NOTEBOOK] for at in range(0, len(ordered), _PER_NOTEBOOK)]


def _one_of_each_kind(findings, with_loud):
    """For each idiom, in a library and in the user's code, the worst finding."""
    kinds = {}
    for each in sorted(
        findings, key=lambda f: (list(Verdict).index(f.verdict), len(f.program.parts))
    ):
        if with_loud or each.verdict.is_failure:
            kinds.setdefault((each.part.idiom.name, "library" in each.part.place.value), each)
    return list(kinds.values())


def _confirmed(findings):
    """The text of each. One that needs the other programs in its workers says so."""
    for way, group in itertools.groupby(findings, lambda each: each.way):
        own = list(group)
        alone, _ = judging.examine(list(dict.fromkeys(each.program for each in own)), [way])
        again = {(each.program, each.part, each.verdict) for each in alone}
        for each in own:
            is_its_own = (each.program, each.part, each.verdict) in again
            yield f"{each}{'' if is_its_own else _NOT_ALONE}"


def _print_counts(programs, findings, reused):
    uses = collections.Counter(part.idiom.name for each in programs for part in each.parts)
    print(f"\n{'':36}{'uses':>6}", *(f"{verdict.name.lower():>8}" for verdict in Verdict), " where")
    for name in sorted({each.part.idiom.name for each in findings}):
        own = [each for each in findings if each.part.idiom.name == name]
        counts = (len({(f.program, f.part) for f in own if f.verdict is v}) for v in Verdict)
        failed = [each for each in own if each.verdict.is_failure] or own
        places = sorted({each.part.place.name.lower() for each in failed})
        where = f"{'+'.join(sorted({each.way for each in failed}))}: {' '.join(places)}"
        print(f"{name:36}{uses[name]:6}", *(f"{n or '':>8}" for n in counts), "", where)
    print()
    for verdict in Verdict:
        count = len({each.program for each in findings if each.verdict is verdict})
        print(f"{count:6} {verdict.name.lower()}: {verdict.value}")
    failed = {each.program for each in findings if each.verdict.is_failure}
    print(f"{len(failed)} of {len(programs)} programs failed. The last two counts are no failures.")
    if reused is not None:
        later = sum(each.epochs - 1 for each in programs)
        print(
            f"Under reuse, {reused} of {later} later epochs ran in an interpreter of an earlier one."
        )
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
