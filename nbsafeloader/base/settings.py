"""The user's settings. `%config NBSafeLoader.x` wins over the variable `NBSAFELOADER_X`.

Read one with `this_process.settings.read(name)`. Each child is sent its parent's.
"""

from __future__ import annotations

import os
from typing import Any

from traitlets import Bool, Enum, Float, TraitError, Unicode
from traitlets.config import Configurable

_DEFAULTS: dict[str, Any] = {
    "warm": "auto",
    "strict": False,
    "fallback": None,
    "exclude": "",
    "idle_seconds": 300.0,
    "cache": "",
}


class NBSafeLoader(Configurable):
    """How nbsafeloader starts children. None means: read the environment variable."""

    warm = Enum(
        ["auto", "fork", "reuse", "off"],
        default_value=None,
        allow_none=True,
        help=(
            "How processes are kept ready, so that workers, ranks and pools start quickly: auto, "
            "fork, reuse or off."
        ),
    ).tag(config=True)
    strict = Bool(
        None, allow_none=True, help="Refuse to start a child if any value cannot be sent."
    ).tag(config=True)
    fallback = Bool(
        None,
        allow_none=True,
        help="Load as with num_workers=0 if workers need what cannot be sent. On in notebooks.",
    ).tag(config=True)
    exclude = Unicode(
        None,
        allow_none=True,
        help="Modules, comma-separated, that children import afresh, without your changes.",
    ).tag(config=True)
    idle_seconds = Float(
        None, allow_none=True, min=0, help="How long unused warm processes and data are kept."
    ).tag(config=True)
    cache = Unicode(
        None,
        allow_none=True,
        help="The folder for the cache that speeds up a kernel's first start, or off.",
    ).tag(config=True)

    def read(self, name: str) -> Any:
        """Return a setting from `%config`, or else from its variable, or else its default."""
        if (value := getattr(self, name)) is not None:
            return value
        variable = f"NBSAFELOADER_{name.upper()}"
        if not (text := os.environ.get(variable, "").strip()):
            return _DEFAULTS[name]
        trait: Any = getattr(type(self), name)
        try:
            value = trait.validate(self, trait.from_string(text))
        except (TraitError, ValueError):
            raise ValueError(f"{variable} is {text!r}, but must be {trait.info()}.") from None
        return _DEFAULTS[name] if value is None else value

    def check_variables(self) -> None:
        """Raise ValueError if an `NBSAFELOADER_*` variable that is in use has an invalid value."""
        for name in _DEFAULTS:
            self.read(name)

    def overrides(self) -> dict[str, Any]:
        """Return what `%config` has set, for a child, which inherits only the environment."""
        return {name: getattr(self, name) for name in _DEFAULTS}

    def override(self, values: dict[str, Any]) -> None:
        """Apply the parent's `overrides()` in a child."""
        for name, value in values.items():
            setattr(self, name, value)

    def excluded_modules(self) -> tuple[str, ...]:
        return tuple(self.read("exclude").replace(",", " ").split())
