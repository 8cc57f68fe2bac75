"""Run programs in one way. Many share a notebook process, and a few share each epoch's workers."""

import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from .rendering import render

MODES = ("fork", "reuse")  # ours. The other ways are "plain fork" and "stock spawn".
NOTEBOOK = "notebook"  # in the place of a worker's number, for a preview
_METHODS = {"plain fork": "fork", "stock spawn": "stock"}
_LIBRARY = Path(__file__).with_name("site-packages")
_PATIENCE_SECONDS = 900


@dataclass
class Outcome:
    """What one program gave in one way."""

    # By the part's letter, and then by (epoch, worker, index).
    samples: dict = field(default_factory=lambda: collections.defaultdict(dict))
    notices: list[str] = field(default_factory=list)
    error: str | None = None  # that ended its epochs
    reused_epochs: int = 0  # in which a worker's process had served this program before


def run(batches, way):
    """The Outcome of each program. After an error, the rest go on in a new notebook."""
    outcomes = {}
    while batches:
        results = _run_notebook(batches, way)
        done, batches = batches[: len(results)], batches[len(results) :]
        for batch, result in zip(done, results, strict=True):
            notices = re.split(r"(?m)^(?=nbsafeloader: )", result["printed"])
            notices = [text.strip() for text in notices if text.strip()]
            unclaimed = [text for text in notices if not re.search(r"_p\d", text)]
            if len(batch) > 1 and (result["error"] or unclaimed):
                batches = [*([program] for program in batch), *batches]  # to see whose it is
                continue
            outcomes |= {program: _outcome(program, result) for program in batch}
            for program, outcome in outcomes.items():
                outcome.notices += [t for t in notices if re.search(rf"_{program.tag}(?![v\d])", t)]
            outcomes[batch[0]].notices += unclaimed
    return outcomes


def _outcome(program, result):
    outcome, name, pids = Outcome(error=result["error"]), f"rows_{program.tag}", set()
    for epoch, seen in enumerate(result["epochs"][: program.epochs]):
        workers = seen["workers"][: program.workers]
        readers = {number: samples for number, (_, samples) in enumerate(workers)}
        for reader, samples in {NOTEBOOK: seen["previews"], **readers}.items():
            for letter, texts in samples[name].items():
                outcome.samples[letter] |= {(epoch, reader, n): t for n, t in enumerate(texts)}
        outcome.reused_epochs += any(pid in pids for pid, _ in workers)
        pids.update(pid for pid, _ in workers)
    return outcome


def _run_notebook(batches, way):
    """A result for each batch, up to the first that has an error."""
    with tempfile.TemporaryDirectory(prefix="generated-") as name:
        folder, order = Path(name), []
        for batch in batches:
            scripts = [render(program, as_workaround=way == "stock spawn") for program in batch]
            workers = max(program.workers for program in batch)
            order.append((workers, {script.dataset: script.cells for script in scripts}))
            for path, text in (item for script in scripts for item in script.files.items()):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text)
        (folder / "order.json").write_text(json.dumps(order))
        ended = subprocess.run(
            [
                sys.executable,
                "-c",
                "import tiny_notebook as n; n.main()",
                _METHODS.get(way, "ours"),
            ],
            cwd=folder,
            env=_environment(folder, way),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
        )
        if not (folder / "results.jsonl").exists():
            raise RuntimeError(f"The notebook did not start under {way}:\n{ended.stderr}")
        results = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    if len(results) < len(batches) and not (results and results[-1]["error"]):
        error = f"The notebook ended with code {ended.returncode}:\n{ended.stderr}"
        results.append({"epochs": [], "error": error, "printed": ""})
    return results


def _environment(folder, way):
    unwanted = ("NBSAFELOADER_", "PYTHONHASHSEED", "PYTHONDONTWRITEBYTECODE")
    kept = {name: text for name, text in os.environ.items() if not name.startswith(unwanted)}
    return kept | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_LIBRARY), kept.get("PYTHONPATH")])),
        "IPYTHONDIR": str(folder),
        "OPENBLAS_NUM_THREADS": "1",
        "NBSAFELOADER_WARM": way if way in MODES else "",
    }
