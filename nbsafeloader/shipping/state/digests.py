"""Short signs of what text, buffers and objects written in C hold."""

from __future__ import annotations

import contextlib
import copyreg
import io
import operator
import pickle
import sys
import zlib
from types import BuiltinFunctionType
from typing import Any

from nbsafeloader.objects import origins

# torch seeds these in a worker, and they travel as native settings otherwise.
_GLOBAL_GENERATORS = ("random:_inst", "numpy.random.mtrand:_rand", "torch:default_generator")
_OF_DATA = ("numpy", "torch")


def of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def of_bytes(content: Any) -> int:
    return zlib.crc32(content)


def of_native(value: Any) -> Any:
    """None unless it is known to be data. The pickle of a handle would mean nothing."""
    if any(value is _held_at(home) for home in _GLOBAL_GENERATORS):
        return None
    with contextlib.suppress(Exception):  # however it refuses
        return _of_content(value.detach().numpy() if _is_a_tensor(value) else value)
    return None


def may_change(value: Any) -> bool:
    return not hashes_by_value(value) or _is_a_tensor(value)


def hashes_by_value(value: Any) -> bool:
    method: Any = type(value).__hash__
    return method not in (None, object.__hash__)


def is_unseeded(value: Any) -> bool:
    """Whether it is a NumPy generator that the system has seeded, or a method of one."""
    generator = value.__self__ if type(value) is BuiltinFunctionType else value
    if not str(type(generator).__module__).startswith("numpy.random"):
        return False
    engine = getattr(generator, "_bit_generator", generator)
    entropy = getattr(getattr(engine, "_seed_seq", None), "entropy", None)
    return type(entropy) is int and entropy > 2**64


def _of_content(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(value) as view:
        if view.format != "O":
            return view.format, view.shape, of_bytes(view if view.c_contiguous else view.tobytes())
    package = str(type(value).__module__).partition(".")[0]
    if package not in (*_OF_DATA, *sys.stdlib_module_names):
        return None
    reduce = copyreg.dispatch_table.get(type(value), operator.methodcaller("__reduce_ex__", 4))
    if type(name := reduce(value)) is str:  # a constant, such as torch.float16
        return name
    pickler = pickle.Pickler(file := io.BytesIO(), 4)
    pickler.fast = True  # or equal values would differ in what they share
    pickler.dump(value)
    return of_bytes(file.getbuffer())


def _is_a_tensor(value: Any) -> bool:
    return issubclass(type(value), _held_at("torch:Tensor") or ())


def _held_at(home: str) -> Any:
    module, _, name = home.partition(":")
    return origins.namespace_of(sys.modules.get(module)).get(name)
