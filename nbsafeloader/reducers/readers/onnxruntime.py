"""The reducer for onnxruntime's sessions.

A session has already read its model, and does not show all its options. So patches record the
model's file and the options as the session is created.
"""

from __future__ import annotations

import copy
import functools
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.patches import Patches
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.memory import open_files
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers.readers import reopening
from nbsafeloader.reducers.readers.reopening import ReaderFile

_SETTERS = ("add_", "set_", "register_", "clear_")
# These take only text and numbers, so a child can call them with the same arguments.
_REPEATABLE_SETTERS = ("add_session_config_entry", "add_free_dimension_override")
_FILE_WRITING_OPTIONS = ("optimized_model_filepath", "enable_profiling")  # left to the parent

Calls = list[tuple[str, tuple[Any, ...], dict[str, Any]]]


@dataclass(frozen=True)
class _SessionRecord:
    """How a session was created."""

    source: ReaderFile | None
    properties: dict[str, Any]
    calls: Calls | None  # of the options' setters, or None if the options are older than the patch
    arguments: tuple[Any, ...]


def _patch(patches: Patches) -> None:
    calls: weakref.WeakKeyDictionary[Any, Calls] = weakref.WeakKeyDictionary()

    def begin(original: Any, options: Any) -> None:
        original(options)
        calls[options] = []

    def record(name: str, original: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(options, *args, **kwargs)
        kept = (args, kwargs) if name.startswith(_REPEATABLE_SETTERS) else ((), {})
        calls.get(options, []).append((name, *kept))
        return result

    def create(original: Any, session: Any, *arguments: Any) -> None:
        """Record how the session is created. set_providers() creates it again through here."""
        source = session._model_path and ReaderFile.before_reading(session._model_path)
        options = session._sess_options
        properties = {} if options is None else _properties(options)
        made = [] if options is None else copy.copy(calls.get(options))
        original(session, *arguments)
        reopening.record_opening(
            session, _SessionRecord(source, properties, made, copy.deepcopy(arguments))
        )

    patches.wrap("onnxruntime:SessionOptions.__init__", begin)
    for name in list(vars(sys.modules["onnxruntime"].SessionOptions)):
        if name.startswith(_SETTERS):
            patches.wrap(f"onnxruntime:SessionOptions.{name}", functools.partial(record, name))
    patches.wrap("onnxruntime:InferenceSession._create_inference_session", create)


PATCHES = {"onnxruntime": _patch}


@reducer_for("onnxruntime:InferenceSession")
def reduce_session(session: Any, destination: Destination) -> Reduced:
    made: _SessionRecord = reopening.recorded_opening(session)
    if made.calls is None:
        raise errors.SendProblem("its options were made before nbsafeloader was loaded")
    for name, _, _ in made.calls:
        if not name.startswith(_REPEATABLE_SETTERS):
            raise errors.SendProblem(
                f"its options were changed with {name}(), which cannot be copied"
            )
    providers, provider_options, disabled = (*made.arguments, None)[:3]
    if "user_compute_stream" in repr(made.arguments):
        raise errors.SendProblem("it uses a GPU stream of this process")
    if session._model_path and not made.source:
        raise open_files.file_gone()
    keywords = {
        "providers": providers,
        "provider_options": provider_options,
        "disabled_optimizers": disabled,
        "enable_fallback": session._enable_fallback,
        "read_config_from_model": session._read_config_from_model,
    }
    model = session._model_path or session._model_bytes
    arguments = model, made.properties, made.calls, keywords
    return reopening.reduce_reader(session, destination, made.source, _describe, _open, *arguments)


def _properties(options: Any) -> dict[str, Any]:
    names = (name for name, member in vars(type(options)).items() if type(member) is property)
    return {name: getattr(options, name) for name in names if name not in _FILE_WRITING_OPTIONS}


def _describe(session: Any) -> object:
    ends = *session.get_inputs(), *session.get_outputs()
    return session.get_providers(), [(end.name, end.type, end.shape) for end in ends]


def _open(model: Any, properties: dict[str, Any], calls: Calls, keywords: dict[str, Any]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    for name, value in properties.items():
        setattr(options, name, value)
    for name, args, kwargs in calls:
        getattr(options, name)(*args, **kwargs)
    return onnxruntime.InferenceSession(model, options, **keywords)
