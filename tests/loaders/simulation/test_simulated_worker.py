"""What a simulated worker does is its own, and so is what the notebook does meanwhile."""

import collections
import csv
import ctypes
import dataclasses
import functools
import gc
import gzip
import importlib
import io
import itertools
import os
import queue
import random
import signal
import sys
import threading
import types
import weakref
from xml.parsers import expat

import numpy as np
import PIL.Image
import pytest
import torch

import nbsafeloader
from nbsafeloader.base.errors import NotShippableError
from nbsafeloader.base.objects import random_seeds
from nbsafeloader.base.patches import Patches
from nbsafeloader.loaders.simulation import array_copies, switched_state
from nbsafeloader.loaders.simulation.simulated_worker import SimulatedWorker

CALLS = 0
LARGE = 2**20  # items, which is more than stays in place


class Rows(torch.utils.data.Dataset):
    def __init__(self, **parts):
        vars(self).update(parts)


class Counting(Rows):
    seen = 0

    def count(self, cache=[]):  # noqa: B006
        global CALLS
        CALLS += 1
        Counting.seen += 1
        cache.append(1)
        return CALLS, Counting.seen, len(cache)


class Slotted:
    __slots__ = ("empty", "full")


@dataclasses.dataclass(frozen=True)
class Sample:
    pixels: object


Pair = collections.namedtuple("Pair", "pixels label")


def simulate(dataset, **options):
    """A function that calls its argument with the worker's dataset, and copies the result out."""
    worker = SimulatedWorker({"dataset": dataset}, **options)
    return lambda work: worker.run(lambda: worker.copy_out(work(worker.roots["dataset"])))


def slotted(pixels):
    holder = Slotted()
    holder.full = pixels
    return holder


def in_cells(pixels):
    cells = np.empty(1, object)
    cells[0] = pixels
    return cells


def cached(pixels):
    given = [pixels]
    function = functools.lru_cache(lambda key: given.pop())
    function(0)
    return function


HOLDERS = {
    "list": (lambda x: [x], lambda held: held[0]),
    "dict": (lambda x: {"x": x}, lambda held: held["x"]),
    "deque": (lambda x: collections.deque([x], 2), lambda held: held[0]),
    "ordered": (lambda x: collections.OrderedDict(x=x), lambda held: held["x"]),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda held: held["x"]),
    "namedtuple": (lambda x: Pair(x, 0), lambda held: held.pixels),
    "dataclass": (Sample, lambda held: held.pixels),
    "slots": (slotted, lambda held: held.full),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda held: held.x),
    "a library's": (lambda x: collections.UserDict(x=x), lambda held: held["x"]),
    "objects": (in_cells, lambda held: held[0]),
    "closure": (lambda x: lambda: x, lambda held: held()),
    "partial": (lambda x: functools.partial(dict, x=x), lambda held: held()["x"]),
    "method": (lambda x: {"x": x}.get, lambda held: held("x")),
    "cache": (cached, lambda held: held(0)),
}


@pytest.mark.parametrize("make", [np.ones, torch.ones])
@pytest.mark.parametrize("place", ["near", "large", "far"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_edits_in_place_are_the_workers_own(holder, place, make):
    wrap, unwrap = HOLDERS[holder]
    count = 80 if place == "far" else 1
    rows = Rows(items=[wrap(make(LARGE if place == "large" else 2)) for _ in range(count)])

    def double(rows):
        pixels = unwrap(rows.items[-1])
        pixels *= 2
        return pixels[:1]

    for _ in range(2):
        run = simulate(rows)
        assert [each.item() for each in (run(double), run(double))] == [2, 4]
        assert unwrap(rows.items[-1])[0] == 1


@pytest.mark.parametrize("size", [4, LARGE])
def test_views_stay_views_and_each_side_keeps_its_changes(size):
    base = np.zeros(size)
    rows = Rows(tail=base[2:], base=base, tensor=torch.from_numpy(base), gain=1, names=["a"])
    run = simulate(rows)
    run(lambda rows: (rows.tensor[2].add_(5), rows.tensor.unsqueeze_(0), rows.names.append("b")))
    base[3], rows.gain, rows.added = 7, 2, True
    rows.names.append("c")
    seen = run(lambda rows: (rows.tail[:2].tolist(), rows.gain, rows.names, hasattr(rows, "added")))
    assert seen == ([5, 0], 1, ["a", "b"], False)
    assert rows.base is base and base[2:4].tolist() == [0, 7] and rows.tensor.shape == (size,)
    assert (rows.gain, rows.names, rows.added) == (2, ["a", "c"], True)


def test_globals_classes_cells_defaults_and_slots():
    total = 0

    def add():
        nonlocal total
        total += 1
        return total

    def work(rows):
        rows.slotted.empty = rows.new = 2
        del rows.slotted.full
        return *rows.count(), rows.add()

    rows = Counting(slotted=slotted(1), add=add)
    assert simulate(rows)(work) == simulate(rows)(work) == (1, 1, 1, 1)
    assert (CALLS, Counting.seen, total, rows.slotted.full) == (0, 0, 0, 1)
    assert not hasattr(rows, "new") and not hasattr(rows.slotted, "empty")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "TIFF", "BMP"])
def test_an_image_that_has_been_read_from_a_file(kind, tmp_path):
    PIL.Image.new("L", (2, 2), 0).save(tmp_path / "image", kind)
    with PIL.Image.open(tmp_path / "image") as image:
        image.load()

    def work(rows):
        rows.image.putpixel((0, 0), rows.image.getpixel((0, 0)) + 1)
        return rows.image.getpixel((0, 0)), rows.image.format

    assert [simulate(Rows(image=image))(work) for _ in range(2)] == [(1, kind)] * 2
    assert image.getpixel((0, 0)) == 0


def test_an_image_that_has_yet_to_be_read_is_left_alone(tmp_path):
    PIL.Image.new("L", (2, 2), 7).save(tmp_path / "image.png")
    rows = Rows(image=PIL.Image.open(tmp_path / "image.png"))
    assert simulate(rows)(lambda rows: rows.image.getpixel((0, 0))) == 7  # which closes its file
    assert rows.image.getpixel((0, 0)) == 7


def test_the_buffers_of_a_module():
    def work(rows):
        rows.norm(torch.tensor([[1.0], [3.0]]))
        return rows.norm.num_batches_tracked.item()

    rows = Rows(norm=torch.nn.BatchNorm1d(1))
    assert simulate(rows)(work) == simulate(rows)(work) == 1 and rows.norm.running_mean == 0


def test_a_per_worker_handle_that_is_open_is_not_opened_twice():
    rows = Rows(lock=nbsafeloader.per_worker(threading.Lock))
    rows.lock.acquire()
    assert simulate(rows)(lambda rows: rows.lock.locked())
    assert not simulate(rows, protects_streams=True)(lambda rows: rows.lock.locked())


@pytest.mark.ecosystem
def test_frames_and_the_arrays_in_their_cells():
    import pandas as pd

    frame = pd.DataFrame({"x": [1.0], "pixels": in_cells(np.ones(2 * LARGE))})
    frame.unit = "cm"

    def work(rows):
        rows.frame.loc[0, "x"] *= 2
        rows.frame.pixels[0][0] += 5
        return rows.frame.x[0], rows.frame.pixels[0][0], rows.frame.unit

    assert [simulate(Rows(frame=frame))(work) for _ in range(2)] == [(2, 6, "cm")] * 2
    assert frame.x[0] == frame.pixels[0][0] == 1


def test_shared_memory_stays_shared_and_private_maps_do_not(tmp_path):
    np.save(tmp_path / "ones.npy", np.ones(LARGE))
    private, written = (np.load(tmp_path / "ones.npy", mmap_mode=mode) for mode in ("c", "r+"))
    private[0] = 3
    rows = Rows(private=private, written=written, counter=torch.zeros(1).share_memory_())
    rows.tensor = torch.from_numpy(private)

    def work(rows):
        rows.private[0] *= 2
        rows.written[-1] += 1
        rows.counter += 1
        return rows.tensor[0].item()

    assert simulate(rows)(work) == simulate(rows)(work) == 6
    assert (private[0], written[-1], rows.counter.item()) == (3, 3, 2)


def test_workers_may_share_one_copy_of_a_very_large_array(monkeypatch):
    monkeypatch.setattr(array_copies, "_IN_A_FILE_FROM_BYTES", 1)
    rows, files = Rows(pixels=torch.ones(2 * LARGE)), array_copies.ArrayFiles()
    for _ in range(2):
        assert simulate(rows, array_files=files)(lambda rows: rows.pixels.mul_(2)[-1].item()) == 2
    assert len(files) == 1 and rows.pixels[-1] == 1


def test_a_batch_costs_the_same_whatever_the_data_and_its_cache(monkeypatch):
    def items_read(count):
        rows = Rows(records=[Sample([np.ones(2)]) for _ in range(count)], cache={"train": {}})
        rows.pixels = np.ones(count * 1000)
        run, read = simulate(rows), []
        run(lambda rows: rows.cache["train"].update(dict.fromkeys(range(count))))
        with monkeypatch.context() as patches:
            patches.setattr(
                switched_state, "switch_all", lambda all: read.extend(each.read() for each in all)
            )
            run(lambda rows: None)
        return sum(map(len, read))

    assert items_read(500) == items_read(2000)


def test_a_batch_does_not_keep_the_workers_data_alive():
    worker = SimulatedWorker({"dataset": Rows(pixels=np.ones(LARGE))})
    memory = worker.run(lambda: weakref.ref(worker.roots["dataset"].pixels.base))
    batch = worker.run(lambda: worker.copy_out([worker.roots["dataset"].pixels[:2]]))
    gc.disable()
    try:
        worker = None
        assert memory() is None and batch[0].tolist() == [1, 1]
    finally:
        gc.enable()


@pytest.mark.parametrize("size", [4, LARGE])
def test_c_code_still_fills_a_buffer_whose_address_it_has(size):
    rows = Rows(buffer=np.zeros(size))
    rows.pointer = rows.buffer.ctypes.data_as(ctypes.POINTER(ctypes.c_double))

    def work(rows):
        rows.pointer[0] = 5
        return rows.buffer[0]

    assert simulate(rows)(work) == 5


def test_a_handle_still_calls_back_into_the_dataset():
    class Tags(Rows):
        def start(self, name, _):
            self.tags.append(name)

    rows = Tags(parser=expat.ParserCreate(), tags=[], texts=[])
    rows.parser.StartElementHandler, rows.parser.CharacterDataHandler = (
        rows.start,
        rows.texts.append,
    )
    found = simulate(rows)(lambda rows: (rows.parser.Parse("<a>b</a>"), rows.tags, rows.texts))
    assert found[1:] == (["a"], ["b"]) and rows.tags == rows.texts == []


def test_an_attribute_with_the_position_of_a_shared_stream_is_shared():
    class Frames(Rows):
        def read(self):
            self.place += 1
            self.gain *= 2
            self.boxes[0] *= 2
            self.seen.append([next(self.source.frames)])
            return self.place, self.seen[self.place], self.gain.item(), self.boxes[0][0]

    frames = Frames(source=Rows(frames=(n for n in range(9))), place=-1, seen=[])
    frames.gain, frames.boxes = torch.ones(1), [np.ones(LARGE)]
    assert [simulate(frames)(Frames.read) for _ in range(3)] == [(n, [n], 2, 2) for n in range(3)]


@pytest.mark.parametrize("size", [4, LARGE])
def test_an_array_that_is_filled_from_a_stream_is_shared_with_its_counter(size):
    class Frames(Rows):
        def decode(self):
            return next(self.source)

        def read(self):
            while self.count < 2:
                frame = self.decode()
                self.frames[self.count] = frame
                self.sums[0] += frame
                self.count += 1
            self.gain[0] *= 2
            return self.frames[:2].tolist(), self.gain[0]

    frames = Frames(source=(n for n in (7, 8)), count=0, frames=np.zeros(size))
    frames.gain, frames.sums = np.ones(1), np.zeros(1)
    assert [simulate(frames)(Frames.read) for _ in range(2)] == [([7, 8], 2)] * 2
    assert frames.sums[0] == 15


def test_an_attribute_that_mirrors_a_handles_setting_is_shared():
    class Parsing(Rows):
        def read(self):
            self.calls += 1
            for size in (1000, 2000):
                if self.size != size:
                    self.parser.buffer_size = size
                    self.size = size
                yield self.parser.buffer_size, self.calls

    rows = Parsing(parser=expat.ParserCreate(), size=1000, calls=0)
    rows.parser.buffer_size = 1000
    epochs = [simulate(rows)(lambda rows: list(rows.read())) for _ in range(2)]
    assert epochs == [[(1000, 1), (2000, 1)]] * 2


def test_a_variable_with_the_position_of_a_shared_stream_is_shared():
    def read():
        nonlocal place
        place += 1
        boxes[0] *= 2
        return place, next(frames), boxes[0][0]

    frames, place, boxes = (n for n in range(9)), -1, [np.ones(LARGE)]
    assert [simulate(read)(lambda read: read()) for _ in range(2)] == [(0, 0, 2), (1, 1, 2)]


@pytest.mark.parametrize("kind", [collections.OrderedDict, dict, collections.deque, list])
def test_a_loop_through_a_container_may_span_batches(kind):
    held = kind({"a": np.ones(1), "b": np.ones(1)}.items())
    run = simulate(Rows(held=held))
    there = run(lambda rows: (each for each in rows.held))
    assert [(run(lambda _: next(there))[0], here[0]) for here in held] == [("a", "a"), ("b", "b")]


def test_a_thread_of_the_datasets_works_on_between_batches():
    class Ahead(Rows):
        def start(self):
            self.waiting = queue.Queue()
            threading.Thread(target=self.fill).start()

        def fill(self):
            self.may_go.wait()
            try:
                self.waiting.put("row")
            finally:
                self.is_done.set()

    rows = Ahead(may_go=threading.Event(), is_done=threading.Event())
    run = simulate(rows)
    run(Ahead.start)
    rows.may_go.set(), rows.is_done.wait()
    assert run(lambda rows: rows.waiting.get_nowait()) == "row"


def test_a_librarys_object_with_a_handle_is_left_alone(tmp_path):
    (tmp_path / "rows.csv").write_text("a\n1\n2\n")
    with open(tmp_path / "rows.csv") as file:
        rows = Rows(reader=csv.DictReader(file))  # it reads the header once, and keeps it
        assert [simulate(rows)(lambda rows: next(rows.reader)["a"]) for _ in range(2)] == ["1", "2"]


def test_no_copy_closes_what_the_original_holds():
    closed = []

    class Closing:
        def __del__(self):
            closed.append(self)

    rows = Rows(items=[Closing() for _ in range(200)])
    simulate(rows)(lambda rows: None)
    gc.collect()
    assert closed == []


def test_keys_and_the_order_of_a_set():
    nodes, grown = [Slotted() for _ in range(200)], set(range(0, 9000, 3))
    grown -= set(range(8000))
    rows = Rows(nodes=nodes, places={node: n for n, node in enumerate(nodes)}, all=set(nodes))
    rows.grown, rows.seen = grown, set()

    def work(rows):
        is_new = not rows.seen
        rows.seen.add(1)
        return rows.places[rows.nodes[-1]], rows.nodes[-1] in rows.all, list(rows.grown), is_new

    assert simulate(rows)(work) == simulate(rows)(work) == (199, True, list(grown), True)


def lines(path):
    path.write_text("a\nb\nc\nd\n")
    return open(path)


def zipped(path):
    path.write_bytes(gzip.compress(b"a\nb\nc\nd\n"))
    return gzip.open(path, "rt")


STREAMS = {
    "file": lines,
    "gzip": zipped,
    "text in memory": lambda _: io.StringIO("a\nb\nc\nd\n"),
    "list": lambda _: iter(list("abcd")),
    "dict": lambda _: iter(dict.fromkeys("abcd")),
    "lines, numbered": lambda path: enumerate(map(str.strip, lines(path))),
    "per_worker": lambda _: nbsafeloader.per_worker(lambda: (n for n in range(4))),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("protects", [False, True])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_worker_has_its_own_position_in_a_stream(kind, protects, tmp_path):
    rows = Rows(stream=STREAMS[kind](tmp_path / "rows"))
    first, *rest = STREAMS[kind](tmp_path / "same")
    assert next(rows.stream) == first
    for _ in range(2):
        run = simulate(rows, protects_streams=protects)
        read = [run(lambda rows: next(rows.stream)) for _ in range(2)]
        assert read == ([0, 1] if kind == "per_worker" else rest[:2])
    assert list(rows.stream) == rest


@pytest.mark.ecosystem
def test_a_librarys_reader_is_opened_again_and_closed(tmp_path):
    import soundfile

    soundfile.write(tmp_path / "tone.wav", np.zeros(9), 8000)
    rows = Rows(sound=soundfile.SoundFile(tmp_path / "tone.wav"))
    run = simulate(rows)
    there = run(lambda rows: rows.sound)
    assert run(lambda rows: (rows.sound.read(4), rows.sound.tell()))[1] == 4
    del run
    assert there.closed and rows.sound.tell() == 0
    rows.sound.close()


@pytest.mark.parametrize("wrap", [iter, enumerate, csv.reader, itertools.chain, csv.DictReader])
def test_a_stream_that_cannot_be_copied_is_protected(wrap):
    source = (letter for letter in "abc")
    run = simulate(Rows(stream=wrap(source)), protects_streams=True)
    with pytest.raises(NotShippableError, match="would use up its items"):
        run(lambda rows: next(rows.stream))
    assert list(source) == ["a", "b", "c"]


def state_of_the_process():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    modes += (
        torch.is_autocast_enabled("cpu"),
        torch.get_num_threads(),
        np.geterr(),
        torch.ones(1).device,
    )
    return modes, os.getcwd(), os.environ.get("SHARD"), signal.getsignal(signal.SIGINT)


@pytest.mark.parametrize("ending", [None, OSError, KeyboardInterrupt])
def test_settings_are_each_sides_own_however_a_batch_ends(ending, tmp_path):
    def batches():
        torch.set_default_dtype(torch.float64), torch.set_num_threads(threads + 1)
        os.chdir(tmp_path), np.seterr(all="raise"), os.environ.update(SHARD="1")
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            yield state_of_the_process()[:-1]
            yield state_of_the_process()[:-1]
        if ending:
            raise ending

    before, threads = state_of_the_process(), torch.get_num_threads()
    run, stream = simulate(Rows()), batches()
    first = run(lambda _: next(stream))
    assert state_of_the_process() == before and first != before[:-1]
    assert run(lambda _: next(stream)) == first
    with pytest.raises(ending or StopIteration):
        run(lambda _: next(stream))
    assert state_of_the_process() == before


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_the_loops_mode_does_not_reach_the_worker(mode):
    def modes(_=None):
        return torch.is_grad_enabled(), torch.ones(1).is_cpu

    run = simulate(Rows())
    with mode():
        assert run(modes) == (True, True) != modes()
    assert run(modes) == modes() == (True, True)


def test_the_workers_default_device_is_its_own():
    run = simulate(Rows())
    run(lambda _: torch.set_default_device("meta"))
    assert torch.ones(1).is_cpu and torch.get_default_device().type == "cpu"
    assert run(lambda _: torch.ones(1).is_meta)
    run(lambda _: torch.set_default_device(None))
    assert run(lambda _: torch.ones(1).is_cpu)


def test_generators_go_on_from_where_each_side_left_them():
    def draw(rows):
        shared = random.random(), np.random.rand(), torch.rand(1).item()
        return *shared, rows.rng.random(), rows.many[-1].random()

    rows = Rows(rng=np.random.default_rng(0), many=[random.Random(n) for n in range(200)])
    run = simulate(rows)
    drawn = [(run(draw), draw(rows)) for _ in range(2)]
    assert all(there == here for there, here in drawn) and not {*drawn[0][0]} & {*drawn[1][0]}


def test_an_interrupt_as_a_batch_ends_leaves_the_notebooks_state():
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == "_switch_out":
            raise KeyboardInterrupt  # which also ends the profiling

    def work(rows):
        rows.gain = 2
        sys.setprofile(interrupt)

    rows = Rows(gain=1)
    worker = SimulatedWorker({"dataset": rows})
    with pytest.raises(KeyboardInterrupt):
        worker.run(lambda: work(rows))
    assert rows.gain == 1


def test_a_module_whose_effects_are_undone_is_imported_again(tmp_path, monkeypatch):
    (tmp_path / "late_plugin.py").write_text(f"import {__name__} as home\nhome.CALLS += 1")
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        run = simulate(Counting())
        for _ in range(2):
            assert run(lambda _: importlib.import_module("late_plugin") and CALLS) == 1
        assert CALLS == 0 and "late_plugin" not in sys.modules


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_an_unseeded_generator_is_fresh_unless_the_dataset_holds_it(make):
    with Patches() as patches:
        random_seeds.track_seeding(patches)
        held, named = make(), make()

        def draw():
            return held.random(), named.random()

        first, second = (SimulatedWorker({"held": held, "draw": draw}).run(draw) for _ in range(2))
        assert first[0] == second[0] and first[1] != second[1]
        assert random_seeds.is_unseeded(named)
