"""The live panel of loaders, workers and ranks, and the copy of it that a saved notebook keeps.

The words come from status/text.py, and the styles from panel.css. An untrusted notebook loses all
styles, scripts and SVG, so the HTML must read well without them.
"""

from __future__ import annotations

import contextvars
import re
import threading
import time
import uuid
from collections.abc import Iterable
from html import escape
from importlib import resources
from typing import Any, NamedTuple

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import publish_display_data

from nbsafeloader.base.stable_names import stable_name
from nbsafeloader.jupyter import child_display
from nbsafeloader.processes.parent.supervisor import snapshot, supervisor
from nbsafeloader.status import text
from nbsafeloader.status.child_entry import SECONDS_SHOWN
from nbsafeloader.status.records import LoaderFigures, Second, StatusSnapshot, Worker
from nbsafeloader.status.text import JudgedLoader, Overview, Section

_NOT_LIVE = "This panel is no longer live{}. Run %nbsafeloader status for a new one."
_COPY_SECONDS = 2
_COPY_SCRIPT = resources.files(__package__).joinpath("panel.js").read_text("utf-8")
_STYLE = f"<style>{resources.files(__package__).joinpath('panel.css').read_text('utf-8')}</style>"
# The last two keep dollar signs in an error message from being typeset as mathematics.
_CLASSES = ("nbsl", "tex2jax_ignore", "mathjax_ignore")
_ACTIVITIES = ("starting", "reading", "waiting", "stuck")
# The legend's words come from the style sheet, so that they vanish when the timelines do.
_LEGEND = "".join(f'<span class="nbsl-key nbsl-{each}"></span>' for each in _ACTIVITIES)


@stable_name
def dashboard() -> ipywidgets.Widget:
    """Return a panel of loaders, workers and ranks, which updates while other cells run."""
    return _Panel()


class _Panel(ipywidgets.VBox):  # type: ignore[misc]
    """The widget, which the status board redraws until the panel is closed or retired.

    The board's thread and the main thread both draw it. Only parts that change are sent.
    """

    def __init__(self) -> None:
        self._name, self._lock = f"nbsl-{uuid.uuid4().hex}", threading.RLock()
        self._copy: _SavedCopy | None = None
        self._board, self._is_retired = supervisor().board, False
        self._verdict, self._figures, self._details = (ipywidgets.HTML() for _ in range(3))
        fold = ipywidgets.HTML(_STYLE + _style_to_hide_copy(self._name) + _folded(""))
        super().__init__([self._verdict, self._figures, fold, self._details])
        for name in (*_CLASSES, self._name):
            self.add_class(name)
        self._draw(snapshot())
        self._board.add_viewer(self)

    def show(self, status: StatusSnapshot, cell_has_ended: bool) -> None:
        with self._lock:
            if self._is_retired:
                return
            live = self._draw(status)
            if self._copy and child_display.can_update():
                (self._copy.write if cell_has_ended else self._copy.write_if_due)(status, live)

    def retire(self) -> None:
        with self._lock:
            self._is_retired = True  # the board's thread may be about to call show()
            self.add_class("nbsl-over")

    def close(self) -> None:
        with self._lock:
            self._is_retired = True
            self._board.remove_viewer(self)
            for each in self.children:
                each.close()
            super().close()

    def _draw(self, status: StatusSnapshot) -> _PanelHtml:
        drawn = _draw_html(status, _NOT_LIVE.format(""))
        self._verdict.value, self._figures.value, self._details.value = drawn
        return drawn

    def __repr__(self) -> str:
        """Return the panel as text, which shows where there is no widget front end."""
        return text.panel_as_text(snapshot())

    def _repr_mimebundle_(self, **_options: Any) -> dict[str, Any]:
        """Return the widget's view with the whole text.

        ipywidgets would cut the text short, and before release 8 has no such method.
        """
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {"text/plain": repr(self), child_display.WIDGET_VIEW: view}

    def _ipython_display_(self) -> None:
        bundle = self._repr_mimebundle_()
        if child_display.can_update():
            with self._lock:
                self._copy, status = _SavedCopy(self._name), snapshot()
                self._copy.write(status, self._draw(status))
            bundle["text/plain"] = ""  # this text would never be updated
        publish_display_data(bundle)


class _SavedCopy:
    """A copy of the panel as an ordinary output, since a notebook does not save a widget.

    The live panel's style hides the copy.
    """

    def __init__(self, name: str) -> None:
        self._name, self._context = name, contextvars.copy_context()
        self._shown: _PanelHtml | None = None
        self._written = 0.0
        kernel = _kernel_id()
        self._script = f'<script>({_COPY_SCRIPT})("{name}", "{kernel}")</script>' if kernel else ""

    def write(self, status: StatusSnapshot, live: _PanelHtml) -> None:
        """Update the copy if the live panel has changed. Updates mark the notebook unsaved."""
        if live == self._shown:
            return
        is_update, self._shown, self._written = bool(self._shown), live, time.monotonic()
        not_live = _NOT_LIVE.format(time.strftime(", and dates from %Y-%m-%d %H:%M"))
        verdict, figures, details = _draw_html(status, not_live)
        classes = " ".join([*_CLASSES, "nbsl-copy", "nbsl-over", self._name])
        body = f'<div class="{classes}">{verdict}{figures}{_folded(details)}</div>'
        data = {"text/plain": text.panel_as_text(status), "text/html": _STYLE + body + self._script}
        publish_display_data(data, transient={"display_id": self._name}, update=is_update)

    def write_if_due(self, status: StatusSnapshot, live: _PanelHtml) -> None:
        """Update the copy from the board's thread, at most every two seconds.

        ipykernel knows no cell for that thread, so this runs in the context of the panel's cell.
        """
        if time.monotonic() - self._written > _COPY_SECONDS:
            self._context.copy().run(self.write, status, live)


def _style_to_hide_copy(name: str) -> str:
    """Return the style that hides a panel's saved copy.

    In JupyterLab it hides only a copy beside the live panel, since a duplicate of the notebook may
    be open too.
    """
    copy, area = f".nbsl.nbsl-copy.{name}", f".jp-OutputArea:has(.jupyter-widgets.{name})"
    hidden = f"{copy}:not(.jp-OutputArea *), {area} .jp-OutputArea-child:has({copy})"
    return f"<style>{hidden} {{ display: none; }}</style>"


def _kernel_id() -> str | None:
    """Return the kernel's id, after which a Jupyter server names the connection file."""
    shell: Any = get_ipython()
    file = str(shell.config.IPKernelApp.get("connection_file", ""))
    found = re.search(r"kernel-([0-9a-f-]{36})\.json$", file)
    return found[1] if found else None


class _PanelHtml(NamedTuple):
    """The panel's three parts, which are redrawn separately.

    A redraw loses the text selection. So the verdict, which people copy, has no changing figure.
    """

    verdict: str
    figures: str
    details: str


def _draw_html(snapshot: StatusSnapshot, not_live: str) -> _PanelHtml:
    """Draw a snapshot. The style sheet shows the line `not_live` once updates have stopped."""
    overview = Overview.of(snapshot)
    verdict = overview.verdict
    quote = _tag("pre", escape(verdict.quote)) * bool(verdict.quote)
    sentence = _tag("p", _tag("strong", escape(verdict.sentence)))
    rows = [row for section in overview.current for row in section.rows]
    is_busy = any(loader.is_running for loader, _ in overview.recent) or any(
        row.state in ("loading", "running") for row in rows
    )
    # Each redraw must differ from the last, to be sent and so to restart the style sheet's timer.
    timer = [f"timed at-{time.monotonic_ns()}"] * is_busy
    figures = [
        _tag("p", escape(not_live), "not-live", *timer),
        _tag("p", escape(verdict.evidence), "evidence") * bool(verdict.evidence),
        *map(_section_html, overview.current),
        _tag("div", _LEGEND, "legend") * bool(rows),
        _recent_loaders_html(overview.recent),
    ]
    return _PanelHtml(
        _tag("div", sentence + quote, "verdict", verdict.level),
        "".join(figures),
        "".join(_details_html(each, overview) for each in overview.recent),
    )


def _section_html(section: Section) -> str:
    html = _heading_html(section.loader) if section.loader else ""
    if section.rows:
        name, state, *figures = text.WORKER_COLUMNS
        rows = _row("th", [name, state, "", *figures]) + "".join(map(_worker_html, section.rows))
        html += _tag("table", rows, "workers")
    return _tag("div", html, "section")


def _heading_html(loader: LoaderFigures) -> str:
    name = _tag("strong", escape(text.title(loader)), "name")
    settings = _tag("span", escape(text.settings(loader)), "soft")
    progress = _tag("span", text.progress(loader), "progress")
    share = min(loader.done / loader.total, 1) if loader.total else 0
    bar = _tag("div", f'<div style="width:{share:.1%}"></div>', "bar")
    return _tag("p", f"{name} {settings} {progress}", "heading") + bar


def _worker_html(worker: Worker) -> str:
    name, state, *figures = map(escape, text.worker_row(worker))
    cells = [name, _tag("span", state, "state"), _timeline_html(worker.timeline), *figures]
    return _row("td", cells, state)


def _timeline_html(seconds: tuple[Second, ...]) -> str:
    """Draw a bar for each second, as high as the share of it in which the worker was busy."""
    first = SECONDS_SHOWN - len(seconds)
    shapes = {"waiting": f"M{first} 0H{SECONDS_SHOWN}V10H{first}z"}
    for at, (activity, share) in enumerate(seconds, first):
        if activity != "waiting":
            shapes[activity] = shapes.get(activity, "") + f"M{at} 10v{-10 * share:.1f}h1V10z"
    paths = "".join(f'<path class="nbsl-{name}" d="{shape}"/>' for name, shape in shapes.items())
    label = f"In the last minute: {', '.join(shapes)}"
    return (
        f'<svg viewBox="0 0 {SECONDS_SHOWN} 10" preserveAspectRatio="none" role="img" '
        f'aria-label="{label}">{paths}</svg>'
    )


def _recent_loaders_html(loaders: list[JudgedLoader]) -> str:
    if len(loaders) < 2:
        return ""
    rows = [_row("th", text.LOADER_COLUMNS)]
    for loader, verdict in loaders:
        *cells, level = map(escape, text.loader_row(loader, verdict))
        rows.append(_row("td", [*cells, _tag("span", level, "state")], verdict.level))
    return _tag("table", "".join(rows), "recent")


def _details_html(judged: JudgedLoader, overview: Overview) -> str:
    loader, verdict = judged
    name = _tag("strong", escape(text.title(loader)))
    about = _tag("span", escape(f"{text.settings(loader)}, {text.progress(loader)}"), "soft")
    paragraphs = [_tag("p", f"{name} {about}")]
    for paragraph in text.details(loader, verdict, overview.verdict):
        first, _, rest = escape(paragraph).partition("\n")
        paragraphs.append(_tag("p", first) + _tag("pre", rest) * bool(rest))
    return _tag("div", "".join(paragraphs), "section")


def _folded(details: str) -> str:
    return f"<details><summary>Details</summary>{details}</details>"


def _tag(name: str, html: str, *css_classes: str) -> str:
    classes = " ".join(f"nbsl-{kind}" for kind in css_classes)
    opening = f'{name} class="{classes}"' if classes else name
    return f"<{opening}>{html}</{name}>"


def _row(name: str, cells: Iterable[str], *css_classes: str) -> str:
    return _tag("tr", "".join(_tag(name, cell) for cell in cells), *css_classes)
