"""An idiom: one ordinary way to keep state, with the ways in which it is changed."""

import enum
from dataclasses import dataclass


class Place(enum.Enum):
    """Where code lives."""

    LIBRARY = "a library"
    PACKAGE = "a submodule of a library"
    TARGET = "a library installed with --target"
    MODULE = "the user's module"
    CELL = "a cell"


LIBRARIES = (Place.LIBRARY, Place.PACKAGE, Place.TARGET)
FILES = (*LIBRARIES, Place.MODULE)


@dataclass(frozen=True)
class Idiom:
    """To add one, put it in the `IDIOMS` of a file in this folder. Fork says what it must give.

    `source` is a module's text, and defines `observe()`, whose result is compared. Under fork that
    must never raise, and must give the same in each run unless the idiom `is_random`. Leave out
    imports of the standard library and of `np`. In the other fields, use the source's names as if
    from inside its module. All of them may use:

    $default   a value, of a kind from values.py
    $value     another of that kind, new for each change
    $number    an integer from 2 to 99, new for each change
    $tag       a word that no other program has, for the names of files and of shared entries
    $file      the path of the module's file
    $plugin    the name of the module that has `plugin` as its text
    """

    name: str
    source: str
    changes: tuple[str, ...] = ()  # a cell or a worker may run each
    cell_changes: tuple[str, ...] = ()  # only a cell may
    held: str = ""  # the dataset keeps this value. Changes call it `held`, and `observe` gets it.
    files: tuple[tuple[str, str], ...] = ()  # the name and the text of each, in the working folder
    plugin: str = ""
    places: tuple[Place, ...] = tuple(Place)
    is_random: bool = False
    is_imported_late: bool = False  # only inside the dataset's method
    may_retire: bool = False  # a reused interpreter, so it is run apart from those that cannot
    weight: float = 1

    @property
    def text(self):
        return "\n".join((self.source, *self.changes, *self.cell_changes, self.held))

    @property
    def needs_numpy(self):
        return "np." in self.text
