"""The panel as HTML, which panel.css styles.

An untrusted notebook loses all styles, scripts and SVG, so the HTML must read well without them.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from html import escape
from importlib import resources
from typing import NamedTuple

from nbsafeloader.status import advice, text
from nbsafeloader.status.records import Loader, Second, Snapshot, Worker
from nbsafeloader.status.text import Overview, Section
from nbsafeloader.status.timeline import SECONDS_SHOWN

STYLE = f"<style>{resources.files(__package__).joinpath('panel.css').read_text('utf-8')}</style>"
# The last two keep dollar signs in an error message from being typeset as mathematics.
CLASSES = ("nbsl", "tex2jax_ignore", "mathjax_ignore")
_ACTIVITIES = ("starting", "reading", "waiting", "stuck")
# Its words come from the style sheet, so that they go when the timelines do.
_LEGEND = "".join(f'<span class="nbsl-key nbsl-{each}"></span>' for each in _ACTIVITIES)


class Drawing(NamedTuple):
    """A redraw loses the selection. So the verdict, which people copy, has no changing figure."""

    verdict: str
    figures: str
    details: str


def draw(snapshot: Snapshot, not_live: str) -> Drawing:
    """`not_live` is the line that the style sheet shows once updates have stopped."""
    overview = Overview.of(snapshot)
    verdict = overview.verdict
    quote = _tag("pre", escape(verdict.quote)) * bool(verdict.quote)
    sentence = _tag("p", _tag("strong", escape(verdict.sentence)))
    rows = [row for section in overview.current for row in section.rows]
    is_busy = any(loader.is_running for loader in overview.recent) or any(
        row.state in ("loading", "running") for row in rows
    )
    # Each redraw must differ from the last, to be sent and so to restart the style sheet's timer.
    timer = [f"timed at-{time.monotonic_ns()}"] * is_busy
    figures = [
        _tag("p", escape(not_live), "not-live", *timer),
        _tag("p", escape(verdict.evidence), "evidence") * bool(verdict.evidence),
        *map(_section, overview.current),
        _tag("div", _LEGEND, "legend") * bool(rows),
        _recent(overview.recent),
    ]
    return Drawing(
        _tag("div", sentence + quote, "verdict", verdict.level),
        "".join(figures),
        "".join(_details(loader, overview) for loader in overview.recent),
    )


def folded(details: str) -> str:
    return f"<details><summary>Details</summary>{details}</details>"


def _tag(name: str, html: str, *kinds: str) -> str:
    classes = " ".join(f"nbsl-{kind}" for kind in kinds)
    return f'<{name} class="{classes}">{html}</{name}>' if kinds else f"<{name}>{html}</{name}>"


def _row(name: str, cells: Iterable[str], *kinds: str) -> str:
    return _tag("tr", "".join(_tag(name, cell) for cell in cells), *kinds)


def _section(section: Section) -> str:
    html = _heading(section.loader) if section.loader else ""
    if section.rows:
        name, state, *figures = text.WORKER_COLUMNS
        rows = _row("th", [name, state, "", *figures]) + "".join(map(_worker, section.rows))
        html += _tag("table", rows, "workers")
    return _tag("div", html, "section")


def _heading(loader: Loader) -> str:
    name = _tag("strong", escape(text.title(loader)), "name")
    settings = _tag("span", escape(text.settings(loader)), "soft")
    progress = _tag("span", text.progress(loader), "progress")
    share = min(loader.done / loader.total, 1) if loader.total else 0
    bar = _tag("div", f'<div style="width:{share:.1%}"></div>', "bar")
    return _tag("p", f"{name} {settings} {progress}", "heading") + bar


def _worker(worker: Worker) -> str:
    name, state, *figures = map(escape, text.worker_row(worker))
    cells = [name, _tag("span", state, "state"), _timeline(worker.timeline), *figures]
    return _row("td", cells, state)


def _timeline(seconds: tuple[Second, ...]) -> str:
    """A bar for each second, as high as the share of it in which the worker was busy."""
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


def _recent(loaders: list[Loader]) -> str:
    if len(loaders) < 2:
        return ""
    rows = [_row("th", text.LOADER_COLUMNS)]
    for loader in loaders:
        *cells, level = map(escape, text.loader_row(loader))
        rows.append(_row("td", [*cells, _tag("span", level, "state")], advice.on(loader).level))
    return _tag("table", "".join(rows), "recent")


def _details(loader: Loader, overview: Overview) -> str:
    name = _tag("strong", escape(text.title(loader)))
    about = _tag("span", escape(f"{text.settings(loader)}, {text.progress(loader)}"), "soft")
    paragraphs = [_tag("p", f"{name} {about}")]
    for paragraph in text.details(loader, overview.verdict):
        first, _, rest = escape(paragraph).partition("\n")
        paragraphs.append(_tag("p", first) + _tag("pre", rest) * bool(rest))
    return _tag("div", "".join(paragraphs), "section")
