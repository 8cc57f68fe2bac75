"""The grammar: a seed becomes a program, which is plain data."""

import enum
import random
from dataclasses import dataclass, replace

from .idioms import IDIOMS
from .idioms.idiom import Idiom, Place
from .values import PLAIN, VALUES

EPOCHS = 3
_SHARE_WITH_NUMPY = 0.12  # importing it costs more than all the rest
_PLACE_WEIGHTS = dict(zip(Place, (5, 1, 0.5, 2, 1.5), strict=True))


class Access(enum.Enum):
    """How the dataset reaches a module's `observe`."""

    IMPORT = enum.auto()
    FROM_IMPORT = enum.auto()
    ATTRIBUTE = enum.auto()  # the dataset holds the function
    LATE_IMPORT = enum.auto()  # inside the method, so perhaps only in workers
    IMPORTLIB = enum.auto()


@dataclass(frozen=True)
class Step:
    """A change or a preview in the cell before an epoch, or a change by that epoch's workers."""

    epoch: int
    change: str | None  # None is a preview: the notebook itself reads a sample
    number: int
    in_workers: bool = False


@dataclass(frozen=True)
class Part:
    """One use of an idiom. The dataset has a method for each."""

    letter: str
    idiom: Idiom
    place: Place
    home: str  # the letter of the part whose module it is in
    access: Access
    value: str  # a key of VALUES
    starts_as_none: bool
    steps: tuple[Step, ...]

    @property
    def needs_numpy(self):
        return self.idiom.needs_numpy or "np." in VALUES[self.value]


@dataclass(frozen=True)
class Program:
    seed: int
    parts: tuple[Part, ...]
    dataset_place: Place
    epochs: int = EPOCHS
    variant: int = 0  # tells apart the smaller forms of one program, which run in one process

    @property
    def tag(self):
        return f"p{self.seed}" + (f"v{self.variant}" if self.variant else "")

    @property
    def needs_numpy(self):
        return any(part.needs_numpy for part in self.parts)

    @property
    def may_retire(self):
        return any(part.idiom.may_retire for part in self.parts)

    @property
    def workers(self):
        """A second one is needed only where two could share a stream or a file."""
        return 1 + any(part.idiom.is_random or bool(part.idiom.files) for part in self.parts)

    def only(self, is_wanted):
        return replace(self, parts=tuple(filter(is_wanted, self.parts)))


def generate(seed):
    chance = random.Random(seed)
    has_numpy = chance.random() < _SHARE_WITH_NUMPY
    parts = []
    for letter in "abc"[: chance.randint(1, 3)]:
        parts.append(_part(chance, letter, has_numpy, parts))
    is_in_cell = any(part.place is Place.CELL for part in parts) or chance.random() < 0.5
    return Program(seed, tuple(parts), Place.CELL if is_in_cell else Place.MODULE)


def _part(chance, letter, has_numpy, earlier):
    idioms = [each for each in IDIOMS.values() if has_numpy or not each.needs_numpy]
    [idiom] = chance.choices(idioms, [each.weight * (1 + 7 * each.needs_numpy) for each in idioms])
    [place] = chance.choices(idiom.places, [_PLACE_WEIGHTS[each] for each in idiom.places])
    hosts = [each for each in earlier if each.place is place and _can_share(idiom, each.idiom)]
    home = chance.choice(hosts).home if hosts and chance.random() < 0.7 else letter
    access = Access.LATE_IMPORT if idiom.is_imported_late else chance.choice(list(Access))
    value, starts_as_none = PLAIN, False
    if "$default" in idiom.text or "$value" in idiom.text:
        kinds = [kind for kind, text in VALUES.items() if has_numpy or "np." not in text]
        [value] = chance.choices(kinds, [1 + 7 * ("np." in VALUES[kind]) for kind in kinds])
        starts_as_none = chance.random() < 0.15
    return Part(letter, idiom, place, home, access, value, starts_as_none, _steps(chance, idiom))


def _can_share(*idioms):
    """Python gives a meaning to a name like `__getattr__`, so it cannot take a suffix."""
    return not any("def __getattr__(name" in each.source or "$file" in each.text for each in idioms)


def _steps(chance, idiom):
    steps = []
    for number in chance.sample(range(2, 100), chance.randint(1, 4)):
        epoch, roll = chance.randrange(EPOCHS), chance.random()
        if roll < 0.25 and idiom.changes:  # never in the last epoch, which leaves no one to see it
            steps.append(Step(epoch % (EPOCHS - 1), chance.choice(idiom.changes), number, True))
        elif roll < 0.75 and (changes := idiom.changes + idiom.cell_changes):
            steps.append(Step(epoch, chance.choice(changes), number))
        else:
            steps.append(Step(epoch, None, number))
    return tuple(sorted(steps, key=lambda step: step.epoch))
