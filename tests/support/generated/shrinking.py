"""Make a program smaller for as long as it gets the same verdict."""

import itertools
from dataclasses import replace

from .idioms.idiom import Place
from .programs import Access, Program
from .values import PLAIN

_PLAIN = ("place", "access", "value", "starts_as_none")  # what `_plainest` replaces


def shrink(findings, examine):
    """The smallest form of each. Each round gives the next forms of all to one `examine`."""
    smallest, unfinished = list(findings), set(range(len(findings)))
    variants, forms_of = itertools.count(1), _likely_forms
    while unfinished:
        tried = {
            replace(form, variant=next(variants)): number
            for number in sorted(unfinished)
            for form in _smaller(smallest[number], forms_of)
        }
        unfinished = unfinished if forms_of is _likely_forms else set()
        forms_of = _next_forms
        for way in {each.way for each in findings}:
            forms = [form for form, number in tried.items() if findings[number].way == way]
            for found in examine(forms, [way])[0] if forms else ():
                number = tried[found.program]
                best = smallest[number]
                is_same = (found.part.letter, found.verdict) == (best.part.letter, best.verdict)
                if is_same and _size(found.program) < _size(best.program):
                    smallest[number] = found
                    unfinished.add(number)
    return smallest


def _smaller(finding, forms_of):
    forms = dict.fromkeys(map(_tidy, forms_of(finding.program, finding.part)))
    return [form for form in forms if _size(form) < _size(finding.program)]


def _likely_forms(program, part):
    """Most failures need one part and one step, and a round costs a new notebook."""
    place = Place.CELL if part.place is Place.CELL else Place.MODULE
    yield replace(program, parts=(part,))
    for steps in [(), *((replace(step, epoch=0),) for step in part.steps)]:
        epochs = 1 + (part.idiom.is_random or any(step.in_workers for step in steps))
        for form in (part, _plainest(part)):
            yield Program(program.seed, (replace(form, steps=steps),), place, epochs)


def _next_forms(program, failing):
    """Each lacks one thing."""
    for part in program.parts:
        if part != failing:
            yield replace(program, parts=tuple(each for each in program.parts if each != part))
        for at in range(len(part.steps)):
            yield _with(program, replace(part, steps=part.steps[:at] + part.steps[at + 1 :]))
        for name in _PLAIN if len(program.parts) == 1 else ():
            yield _with(program, replace(part, **{name: getattr(_plainest(part), name)}))
    if program.epochs > 1:
        yield replace(program, epochs=program.epochs - 1)
        yield replace(program, epochs=program.epochs - 1, parts=tuple(map(_earlier, program.parts)))
    if all(part.place is not Place.CELL for part in program.parts):
        yield replace(program, dataset_place=Place.MODULE)


def _plainest(part):
    return replace(
        part,
        place=Place.LIBRARY if part.place in (Place.PACKAGE, Place.TARGET) else part.place,
        access=part.access if part.idiom.is_imported_late else Access.IMPORT,
        value=PLAIN,
        starts_as_none=False,
    )


def _earlier(part):
    return replace(part, steps=tuple(replace(s, epoch=max(s.epoch - 1, 0)) for s in part.steps))


def _with(program, new):
    return replace(
        program, parts=tuple(new if p.letter == new.letter else p for p in program.parts)
    )


def _tidy(program):
    """Drop the steps of epochs that have gone, and give a part that is alone its own module."""
    for part in program.parts:
        steps = tuple(step for step in part.steps if step.epoch < program.epochs)
        home = part.home if len(program.parts) > 1 else part.letter
        program = _with(program, replace(part, steps=steps, home=home))
    return program


def _size(program):
    parts = program.parts
    oddities = sum(
        getattr(p, name) != getattr(_plainest(p), name) for p in parts for name in _PLAIN
    )
    oddities += program.dataset_place is Place.CELL
    return len(parts), sum(len(part.steps) for part in parts) + program.epochs + oddities
