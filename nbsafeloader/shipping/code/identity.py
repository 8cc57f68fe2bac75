"""Tokens by which a class or function is the same one in every process."""

from __future__ import annotations

import uuid
import weakref
from typing import Any

from nbsafeloader.base.errors import NotShippableError

_by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
# By id, since a metaclass may redefine equality.
_by_id: dict[int, str] = {}
_inherited: set[str] = set()
_blank: set[int] = set()


def token_of(definition: Any) -> str:
    token = _by_id.get(id(definition))
    if token is None:
        token = uuid.uuid4().hex
        enrol(token, definition)
    return token


def enrol(token: str, definition: Any) -> None:
    _by_token[token] = definition
    if id(definition) not in _by_id:
        _by_id[id(definition)] = token
        weakref.finalize(definition, _by_id.pop, id(definition), None).atexit = False


def known(token: str | None) -> Any:
    return _by_token.get(token) if token else None


def recall(token: str, name: str) -> Any:
    if (definition := known(token)) is None:
        raise NotShippableError(f"{name} no longer exists in this process. Run its cell again.")
    return definition


def mark_blank(definition: Any) -> None:
    """Only what was just created gets filled in: a returning class must stay as it is."""
    _blank.add(id(definition))


def is_blank(definition: Any) -> bool:
    return id(definition) in _blank


def mark_filled(definition: Any) -> None:
    _blank.discard(id(definition))


def mark_all_inherited() -> None:
    """The parent has everything known so far, so a token alone will do on the way home."""
    _inherited.update(_by_token)


def inherited_token(definition: Any) -> str | None:
    token = _by_id.get(id(definition))
    return token if token in _inherited else None


def forget() -> None:
    for store in (_by_token, _inherited, _blank):
        store.clear()
    _by_id.clear()
