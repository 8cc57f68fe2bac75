"""Tokens by which a class or function is the same one in every process."""

from __future__ import annotations

import os
import threading
import uuid
import weakref
from typing import Any


class KnownDefinitions:
    """The classes and functions that have come or gone by value. It keeps none of them alive.

    Queues pickle and load on threads of their own, so tokens are given out under `lock`, and
    whoever loads definitions into a running job holds it until they are complete.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # By id, since a metaclass may redefine equality.
        self._by_id: dict[int, tuple[str, weakref.ref[Any]]] = {}
        self._inherited: set[str] = set()
        self.blank: set[int] = set()  # ids of those just created. Only these get filled in.
        self.adopted: set[int] = set()  # ids of imported twins, whose settings are laid over them

    @property
    def are_gone(self) -> bool:
        return not self._by_id

    def token_of(self, definition: Any) -> str:
        with self.lock:
            if id(definition) not in self._by_id:
                self.enrol(f"{os.getpid()}-{uuid.uuid4().hex}", definition)
            return self._by_id[id(definition)][0]

    def is_made_here(self, definition: Any) -> bool:
        return self.token_of(definition).startswith(f"{os.getpid()}-")

    def enrol(self, token: str, definition: Any) -> None:
        by_id, key = self._by_id, id(definition)
        with self.lock:
            self._by_token[token] = definition
            if key not in by_id:
                by_id[key] = token, weakref.ref(definition, lambda _: by_id.pop(key, None))

    def get(self, token: str | None) -> Any:
        with self.lock:
            return self._by_token.get(token) if token else None

    def mark_all_inherited(self) -> None:
        """The parent has all that has arrived so far, so a token alone will do on the way home."""
        with self.lock:
            own = f"{os.getpid()}-"
            self._inherited.update(each for each in self._by_token if not each.startswith(own))

    def inherited_token(self, definition: Any) -> str | None:
        token, _ = self._by_id.get(id(definition), (None, None))
        return token if token in self._inherited else None
