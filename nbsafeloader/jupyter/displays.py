"""The notebook's end of what children display."""

from __future__ import annotations

from IPython.core.getipython import get_ipython

from nbsafeloader.processes.protocol import Display


def can_update() -> bool:
    """A terminal, or %%capture, would show each update as one more output."""
    return hasattr(getattr(get_ipython(), "display_pub", None), "pub_socket")


def of_bar(text: str, name: str, is_update: bool) -> Display:
    shown = {"data": {"text/plain": text}, "transient": {"display_id": name}}
    return Display("publish", {**shown, "update": is_update})


def publish(message: Display) -> None:
    if shell := get_ipython():
        getattr(shell.display_pub, message.method)(**message.arguments)
