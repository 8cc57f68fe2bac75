"""`python -m nbsafeloader demo`: run the quickstart notebook in a real kernel, in the terminal."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import queue
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_NEEDED = ("ipykernel", "matplotlib", "sklearn")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def main() -> int:
    """Run the quickstart notebook, and return the exit status."""
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        needs = ", ".join(missing)
        print(
            f'The demo needs {needs}. In the checkout, run: pip install ".[demo]"', file=sys.stderr
        )
        return 2
    package = Path(__file__).parent.parent
    places = package, package.parent / "notebooks"  # installed, or in a checkout
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    return 0 if run(next(f for p in places if (f := p / "quickstart.ipynb").exists())) else 1


def run(notebook: Path) -> bool:
    """Run a notebook and print its output. Return whether all of its cells succeeded.

    A cell that is tagged raises-exception may fail.
    """
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    with _kernel() as (manager, client):
        for cell in cells:
            source = "".join(cell["source"])
            if cell["cell_type"] != "code":
                for heading in re.findall(r"^#+ (.*)", source, re.MULTILINE):
                    print(f"\n== {heading}", flush=True)
                continue
            error = _execute(manager, client, source)
            if "raises-exception" in cell["metadata"].get("tags", ()) and manager.is_alive():
                print(f"As expected: {error[-1]}" if error else "It did not fail.", flush=True)
            elif error:
                print("\n".join(error), "The demo failed.", sep="\n", file=sys.stderr)
                return False
    return True


@contextlib.contextmanager
def _kernel() -> Iterator[tuple[Any, Any]]:
    """Start a kernel in a temp folder, and yield its manager and a client."""
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import KernelManager

    # With no folders to search, the only kernel is this interpreter's.
    manager: Any = KernelManager(
        ip="127.0.0.1", kernel_spec_manager=KernelSpecManager(kernel_dirs=[])
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with Path(folder, "kernel.log").open("wb") as log:
            manager.start_kernel(cwd=folder, stdout=log, stderr=log)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=120)
            yield manager, client
        finally:
            client.stop_channels()
            manager.shutdown_kernel()


def _execute(manager: Any, client: Any, source: str) -> list[str]:
    """Print the cell's output, and return its traceback if it fails."""
    request = client.execute(source, allow_stdin=False, stop_on_error=False)
    error: list[str] = []
    while manager.is_alive():
        try:
            message = client.get_iopub_msg(timeout=1)
        except queue.Empty:
            continue
        kind, content = message["msg_type"], message["content"]
        if message["parent_header"].get("msg_id") != request:
            continue
        if kind == "stream":
            print(content["text"], end="", flush=True)
        elif kind in ("display_data", "execute_result") and "image/png" not in content["data"]:
            print(content["data"].get("text/plain", ""), flush=True)
        elif kind == "error":
            error = [_COLOURS.sub("", line) for line in content["traceback"]]
        elif kind == "status" and content["execution_state"] == "idle":
            reply = client.get_shell_msg(timeout=30)
            while reply["parent_header"].get("msg_id") != request:
                reply = client.get_shell_msg(timeout=30)
            failed = reply["content"]["status"] == "error"  # a misused magic shows only here
            return error or ([reply["content"]["evalue"]] if failed else [])
    return ["The kernel died."]
