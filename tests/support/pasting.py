"""Do to some cells exactly what an error's advice says."""

import re

EDIT = re.compile(r"In Cell In\[(\d+)\], lines? (\d+)(?: to (\d+))?, write:\n((?:.+\n?)+)")


def followed(advice, cells):
    """`cells` has each one's text by its number."""
    (edit,) = EDIT.findall(advice)
    number, first, last, code = int(edit[0]), int(edit[1]), int(edit[2] or edit[1]), edit[3]
    rows = cells[number].split("\n")
    rows[first - 1 : last] = [code.rstrip("\n")]
    imports = re.findall("Run `(.*)` first", advice)
    return [*imports, *{**cells, number: "\n".join(rows)}.values()]
