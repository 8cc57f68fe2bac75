"""A message and its handles arrive whole or not at all."""

import contextlib
import errno
import os
import signal
import socket
import sys
import threading

import pytest

from nbsafeloader.base.system import system
from nbsafeloader.memory.handles import OutgoingHandles
from nbsafeloader.processes import protocol
from nbsafeloader.processes.channel import Channel


@pytest.fixture
def ends():
    ours, theirs = Channel.pair()
    ours.peer_pid = theirs.peer_pid = os.getpid()
    with contextlib.closing(ours), contextlib.closing(theirs):
        yield ours, theirs


@pytest.fixture
def file(tmp_path):
    (tmp_path / "data").write_bytes(b"content")
    with open(tmp_path / "data", "rb") as opened:
        yield opened


def send_file(channel, file, copies=1):
    envelope = OutgoingHandles()
    descriptors = [envelope.descriptor(file.fileno()) for _ in range(copies)]
    channel.send(protocol.Batch(0, descriptors), envelope)


def files_in(message, file):
    same = [os.path.sameopenfile(fd, file.fileno()) for fd in message.content]
    for fd in message.content:
        os.close(fd)
    return same


def test_messages_keep_their_class_and_order(ends):
    sent = [
        protocol.JobLoaded(),
        protocol.Output("stdout", "é" * 20_000),
        protocol.JobEnded(0, ["json"]),
    ]
    for message in sent:
        ends[0].send(message)
    assert [ends[1].receive().load() for _ in sent] == sent


def test_more_handles_than_one_system_call_takes(ends, file):
    system.lift_handle_limit()
    send_file(ends[0], file, 210)
    assert files_in(ends[1].receive().load(), file) == [True] * 210


@pytest.mark.skipif(sys.platform == "win32", reason="it plays macOS")
def test_handles_wait_for_room_where_macos_refuses_them(ends, file, monkeypatch):
    from nbsafeloader.base.system.macos import MacOS

    def send_fds(*arguments, send=socket.send_fds):
        if refusals:
            raise OSError(refusals.pop(), "refused")
        return send(*arguments)

    monkeypatch.setattr(socket, "send_fds", send_fds)
    refusals = [errno.EMSGSIZE] * 3
    MacOS().send_handles(ends[0].pipe, [file.fileno()], 0)
    received = protocol.Batch(0, MacOS().receive_handles(ends[1].pipe, 1))
    assert files_in(received, file) == [True]
    refusals = [errno.EPIPE]
    with pytest.raises(BrokenPipeError):
        MacOS().send_handles(ends[0].pipe, [file.fileno()], 0)


def test_an_interrupt_at_any_line_loses_the_whole_message_or_nothing(ends, file):
    def trace(_frame, event, _):
        nonlocal lines_left
        if event == "line" and (lines_left := lines_left - 1) == 0:
            signal.raise_signal(signal.SIGINT)
        return trace

    send_file(ends[0], file)  # the first one imports, which has lines of its own
    assert files_in(ends[1].receive().load(), file) == [True]
    arrived, tracer = [], sys.gettrace()
    for line in range(1, 1000):
        lines_left = line
        sender, receiver = Channel.pair()
        sender.peer_pid = os.getpid()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                send_file(sender, file)
            finally:
                sys.settrace(tracer)
        sender.send(protocol.Retire())
        message = receiver.receive().load()
        arrived.append(isinstance(message, protocol.Batch))
        if arrived[-1]:
            assert files_in(message, file) == [True]
            message = receiver.receive().load()
        assert message == protocol.Retire()
        if lines_left > 0:
            break
    assert arrived == sorted(arrived) and 10 < sum(arrived) < len(arrived) < 999


def test_a_send_that_fails_midway_ends_the_channel(ends, file, monkeypatch):
    def refuse(*_):
        raise OSError("too many in flight")

    monkeypatch.setattr(type(system), "send_handles", refuse)
    with pytest.raises(OSError, match="in flight"):
        send_file(ends[0], file)
    with pytest.raises(BrokenPipeError):
        ends[0].send(protocol.Retire())
    ends[0].close()
    with pytest.raises((EOFError, OSError)):
        ends[1].receive()


def test_handles_that_nothing_takes_are_closed(ends, file):
    before, envelope = system.count_handles(), OutgoingHandles()
    envelope.descriptor(file.fileno())
    ends[0].send(protocol.Retire(), envelope)
    packet = ends[1].receive()
    assert packet.load() == protocol.Retire() and system.count_handles() <= before
    with pytest.raises(OSError):
        system.close_handle(*packet.handles)


def test_threads_do_not_mix_their_messages(ends):
    sent = [protocol.Output("stdout", letter * 300_000) for letter in "abcd"]
    for message in sent:
        threading.Thread(target=ends[0].send, args=(message,), daemon=True).start()
    assert sorted((ends[1].receive().load() for _ in sent), key=lambda each: each.text) == sent
