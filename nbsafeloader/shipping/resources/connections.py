"""Pipe ends and sockets, which only a starting child can be handed."""

from __future__ import annotations

from typing import Any

from nbsafeloader.base.backends import BACKENDS
from nbsafeloader.base.errors import Obstacle
from nbsafeloader.base.system import system
from nbsafeloader.memory import handles
from nbsafeloader.objects.steps import Reduced
from nbsafeloader.shipping.destination import Destination
from nbsafeloader.shipping.reducers import forking_reducer, reduces


@reduces("socket:socket", *(f"{backend}.connection:Connection" for backend in BACKENDS))
def reduce_connection(connection: Any, destination: Destination) -> Reduced:
    collector = _collector(destination)
    if connection.fileno() < 0:
        raise Obstacle("it is closed")
    if system.shares_a_socket_once and (share := forking_reducer(type(connection))):
        return collector.for_each_child(share, connection)
    return NotImplemented


@reduces(*(f"{backend}.connection:PipeConnection" for backend in BACKENDS))
def reduce_windows_pipe(pipe: Any, destination: Destination) -> Reduced:
    # The stock reducer parks a copy here, and the pipe never ends if the child dies first.
    handle = _collector(destination).duplicate_for_child(pipe.fileno())
    return type(pipe), (handle, pipe.readable, pipe.writable)


@reduces(*(f"{backend}.heap:Arena" for backend in BACKENDS))
def reduce_arena(_arena: Any, destination: Destination) -> Reduced:
    _collector(destination)
    return NotImplemented


def _collector(destination: Destination) -> handles.Handles:
    if destination.handles is None:
        raise Obstacle(
            "it can be passed only while a local process starts",
            "Pass it in Process(args=...) or Pool(initargs=...), or create it in the process "
            "that uses it.",
        )
    return destination.handles
