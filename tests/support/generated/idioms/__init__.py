"""Every idiom, by its name, which begins with that of its file."""

import dataclasses
import importlib
import pkgutil

IDIOMS = {
    f"{file.name}.{idiom.name}": dataclasses.replace(idiom, name=f"{file.name}.{idiom.name}")
    for file in pkgutil.iter_modules(__path__)
    for idiom in getattr(importlib.import_module(f"{__name__}.{file.name}"), "IDIOMS", ())
}
