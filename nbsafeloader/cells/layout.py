"""Put the imports, helpers and statements of a composed file together as text."""

from __future__ import annotations

import itertools
import sys

from nbsafeloader.cells import literals

_READER = '''\
class _Values(pickle.Unpickler):
    """Reads a value from the file beside this one. It may refer to the definitions here."""

    def persistent_load(self, name):
        return globals()[name]

    @classmethod
    def read(cls, name):
        with pathlib.Path(__file__).with_name(name).open("rb") as file:
            return cls(file).load()'''


def file_text(heading: str, imports: set[str], blocks: list[str], reads_files: bool) -> str:
    if any("_with_attributes(" in block for block in blocks):
        blocks = [literals.WITH_ATTRIBUTES, *blocks]
    if reads_files:
        imports, blocks = imports | {"import pathlib", "import pickle"}, [_READER, *blocks]
    return _joined(["\n\n".join([f'"""{heading}"""', *_grouped(imports)]), *blocks])


def _grouped(imports: set[str]) -> list[str]:
    def group(line: str) -> int:
        package = line.split()[1].partition(".")[0]
        return 0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2

    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line.lower()))
    groups = ("\n".join(line for line in ordered if group(line) == each) for each in range(3))
    return list(filter(None, groups))


def _joined(blocks: list[str]) -> str:
    def stands_apart(block: str) -> bool:
        return any(line.startswith(("def ", "async def ", "class ")) for line in block.split("\n"))

    text = blocks[0]
    for position, (before, block) in enumerate(itertools.pairwise(blocks)):
        gap = 3 if stands_apart(before) or stands_apart(block) else 1 if position else 2
        text += "\n" * gap + block
    return text + "\n"
