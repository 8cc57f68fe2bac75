"""Status records as pieces of HTML, which panel.css lays out.

An update replaces a whole piece, and the selection in it. So text that people copy never shares one
with a figure that changes, and a piece with nothing to say keeps its place.
"""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from importlib import resources

from nbsafeloader.status import text
from nbsafeloader.status.profile import LINES_SHOWN
from nbsafeloader.status.records import HotLine, Loader, Snapshot, Worker

STYLE = f"<style>{resources.files(__package__).joinpath('panel.css').read_text('utf-8')}</style>"
# The last two keep dollar signs in an error message from being typeset as mathematics.
CLASSES = ("nbsl", "tex2jax_ignore", "mathjax_ignore")
_MARKS = {
    "starting": "◌",
    "loading": "●",
    "running": "●",
    "waiting": "○",
    "finished": "✓",
    "stopped": "■",
    "failed": "✕",
}
_STILL_COLUMNS = 2


def pieces(snapshot: Snapshot) -> list[str]:
    return list(_sections(snapshot, "")) or [piece("soft", text.NOTHING_YET)]


def piece(kind: str, html: str) -> str:
    return f'<div class="piece {kind}">{html}</div>'


def joined(parts: list[str], *classes: str) -> str:
    return f'{STYLE}<div class="{" ".join((*CLASSES, *classes))}">{"".join(parts)}</div>'


def _sections(snapshot: Snapshot, depth: str) -> Iterator[str]:
    for each in text.in_order(snapshot):
        if isinstance(each, Loader):
            yield from _loader(each, depth)
            continue
        rank, below = each
        yield piece(f"name {depth}", f"{escape(rank.name)} &nbsp; {_state(rank)}")
        yield piece(f"count {depth}", text.rank_line(rank))
        yield from _notes([rank])
        yield from _sections(below, "inner")


def _loader(loader: Loader, depth: str) -> Iterator[str]:
    share = min(loader.done / loader.total, 1) if loader.total else 0
    figures = "".join(
        f'<span><span class="soft">{label}</span> {value}</span>'
        for label, value in text.figures(loader)
    )
    yield piece(f"name {depth}", escape(loader.name))
    yield piece(f"count {depth}", text.progress(loader))
    yield piece("bar", f'<div style="width:{share:.1%}"></div>')
    yield piece("figures", figures)
    yield piece("ids", _table(loader, slice(_STILL_COLUMNS)))
    yield piece("numbers", _table(loader, slice(_STILL_COLUMNS, None)))
    yield from _notes(list(loader.workers))
    yield piece("stages", text.stages(loader))
    for line in [*loader.hot_lines, *[None] * LINES_SHOWN][:LINES_SHOWN]:
        yield piece("share", f"{line.share:.0%}" if line else "")
        yield piece("line", _hot_line(line) if line else "")
    yield piece("waits", _plot(loader) if loader.waits else "")
    yield piece("start soft", escape(text.start(loader)))
    yield piece("advice", escape(loader.advice))


def _table(loader: Loader, columns: slice) -> str:
    rows = ["".join(f"<th>{column}</th>" for column in text.COLUMNS[columns])]
    for worker in loader.workers:
        cells = [escape(cell) for cell in text.cells(worker)]
        cells[text.COLUMNS.index("State")] = _state(worker)
        rows.append("".join(f"<td>{cell}</td>" for cell in cells[columns]))
    return f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>" if loader.workers else ""


def _state(worker: Worker) -> str:
    return f'<span class="{worker.state}"><i>{_MARKS[worker.state]}</i>{worker.state}</span>'


def _notes(workers: list[Worker]) -> Iterator[str]:
    for worker in workers:
        note, who = text.note(worker), worker.name.replace("DataLoader worker", "Worker")
        if note is None:
            heading = body = ""
        elif worker.error:
            heading, body = f"{who} failed:", f'<pre class="error">{escape(note)}</pre>'
        else:
            heading, _, line = f"{who}: {note}".partition(" at ")
            body = f"<pre>{escape(line)}</pre>"
        yield piece("whose", escape(heading))
        yield piece("note", body)


def _hot_line(line: HotLine) -> str:
    call = f" &rarr; {escape(line.call)}" * bool(line.call)
    return f'<code>{escape(line.code)}</code><div class="soft">{escape(line.place)}{call}</div>'


def _plot(loader: Loader) -> str:
    """The epoch runs from left to right, as in the bar above."""
    waits, top = loader.waits, max(loader.waits) or 1
    width = len(waits) * max((loader.total or 0) / loader.done, 1)
    steps = "".join(f"V{100 - 100 * wait / top:.0f}h1" for wait in waits)
    return (
        f'<span class="soft">{text.waits(loader)}</span>'
        f'<svg viewBox="0 0 {width:.1f} 100" preserveAspectRatio="none" role="img" '
        f'aria-label="{text.waits(loader)}"><path d="M0 100{steps}V100z"/></svg>'
    )
