"""The reducer for soundfile's readers, which continue from the frame that they have reached."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base import errors
from nbsafeloader.base.pickle_steps import Reduced
from nbsafeloader.pickling import job_state
from nbsafeloader.pickling.destination import Destination
from nbsafeloader.pickling.reducer_registry import reducer_for
from nbsafeloader.reducers.readers import reopening
from nbsafeloader.reducers.readers.reopening import ReaderFile


@reducer_for("soundfile:SoundFile")
def reduce_sound(sound: Any, destination: Destination) -> Reduced:
    if sound.closed:
        raise errors.closed_handle_problem()
    if set(sound.mode) & set("wx+"):
        raise errors.open_writer_problem()
    if not sound.seekable():
        raise errors.SendProblem("its format does not let it go back to where it is now")
    source = ReaderFile.of_open_file(sound.name, destination)
    given = ("samplerate", "channels", "subtype", "endian", "format") * (sound.format == "RAW")
    options = {name: getattr(sound, name) for name in given}  # any other file has a header
    arguments = type(sound), source.name, options, sound.tell()
    return reopening.reduce_reader(sound, destination, source, _describe, _open, *arguments)


def _describe(sound: Any) -> object:
    return sound.frames, sound.samplerate, sound.channels, sound.format, sound.subtype, sound.tell()


def _open(kind: Any, name: str, options: dict[str, Any], frame: int) -> Any:
    # A child never runs the __del__ of what it was sent, so the end of the job must close the file.
    sound = job_state.current().rollback.enter_context(kind(name, "r", **options))
    sound.seek(frame)
    return sound
