"""The settings. `%config NBSafeLoader.x` wins over the variable `NBSAFELOADER_X`."""

from __future__ import annotations

import os
from typing import Any

from traitlets import Bool, Enum, Float, TraitError, Unicode
from traitlets.config import Configurable

from nbsafeloader.base.errors import say_once
from nbsafeloader.base.system import system

_DEFAULTS: dict[str, Any] = {"warm": "auto", "strict": False, "exclude": "", "idle_seconds": 300.0}


class NBSafeLoader(Configurable):
    """How nbsafeloader starts children. None means: read the environment variable."""

    warm = Enum(
        ["auto", "fork", "reuse", "off"],
        default_value=None,
        allow_none=True,
        help="How DataLoader workers are kept warm.",
    ).tag(config=True)
    strict = Bool(
        None, allow_none=True, help="Refuse to start a child if any value cannot travel."
    ).tag(config=True)
    exclude = Unicode(
        None, allow_none=True, help="Modules, comma-separated, that children import afresh."
    ).tag(config=True)
    idle_seconds = Float(
        None, allow_none=True, min=0, help="How long an unused warm process is kept."
    ).tag(config=True)


configured = NBSafeLoader()


def read(name: str) -> Any:
    if (value := getattr(configured, name)) is not None:
        return value
    variable = f"NBSAFELOADER_{name.upper()}"
    if not (text := os.environ.get(variable, "").strip()):
        return _DEFAULTS[name]
    trait: Any = configured.traits()[name]
    try:
        value = trait.validate(configured, trait.from_string(text))
    except (TraitError, ValueError):
        raise ValueError(f"{variable} is {text!r}, but must be {trait.info()}.") from None
    return _DEFAULTS[name] if value is None else value


def validate() -> None:
    for name in _DEFAULTS:
        read(name)


def overrides() -> dict[str, Any]:
    """What %config has set. A child has the environment, and needs these as well."""
    return {name: getattr(configured, name) for name in _DEFAULTS}


def warm_mode() -> str:
    mode: str = read("warm")
    if mode == "fork" and not system.can_serve_forks:
        say_once("warm='fork' needs Linux, so 'reuse' is used.")
        return "reuse"
    return mode if mode != "auto" else "fork" if system.can_serve_forks else "reuse"


def excluded_modules() -> tuple[str, ...]:
    return tuple(read("exclude").replace(",", " ").split())
