"""Make a program smaller for as long as it gets the same verdict."""

import itertools
from dataclasses import replace

from . import judging
from .idioms.idiom import Place
from .programs import Access
from .values import PLAIN


def shrink(findings, examine=judging.examine):
    """The smallest form of each. Each round tries the next forms of all, in one notebook."""
    smallest, unfinished = list(findings), set(range(len(findings)))
    variants = itertools.count(1)
    while unfinished:
        tried = {
            replace(form, variant=next(variants)): number
            for number in sorted(unfinished)
            for form in _smaller(smallest[number].program, smallest[number].part)
        }
        unfinished = set()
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


def _smaller(program, part):
    """The boldest forms come with the smallest ones, since a round costs a new notebook."""
    if len(program.parts) > 1:
        alone = program.only(lambda each: each is part)
        forms = [alone, _with(alone, _plainest(part))]
        forms += [
            program.only(lambda each, o=o: each is not o) for o in program.parts if o is not part
        ]
        forms += [_with(program, less) for each in program.parts for less in _fewer_steps(each)[:1]]
    else:
        plain = _plainest(part)
        forms = [_with(program, less) for less in (*_fewer_steps(part), plain)]
        forms += [_with(program, replace(part, **{name: getattr(plain, name)})) for name in _PLAIN]
        forms += [replace(program, epochs=epochs) for epochs in range(1, program.epochs)]
        forms += [_one_epoch_earlier(program)]
        if part.place is not Place.CELL:
            forms += [replace(program, dataset_place=Place.MODULE)]
    return [form for form in dict.fromkeys(map(_tidy, forms)) if _size(form) < _size(program)]


_PLAIN = ("place", "access", "value", "starts_as_none")


def _plainest(part):
    return replace(
        part,
        place=Place.LIBRARY if part.place in (Place.PACKAGE, Place.TARGET) else part.place,
        access=part.access if part.idiom.is_imported_late else Access.IMPORT,
        value=PLAIN,
        starts_as_none=False,
    )


def _fewer_steps(part):
    steps = part.steps
    choices = [(), *((step,) for step in steps)]
    choices += [steps[:at] + steps[at + 1 :] for at in range(len(steps))]
    return [replace(part, steps=each) for each in choices]


def _one_epoch_earlier(program):
    [part] = program.parts
    steps = tuple(replace(step, epoch=max(step.epoch - 1, 0)) for step in part.steps)
    return replace(_with(program, replace(part, steps=steps)), epochs=max(program.epochs - 1, 1))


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
