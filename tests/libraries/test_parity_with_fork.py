"""Random streams, hooks, handles and registrations, in a real child that needs no torch."""

import sys

import pytest

pytestmark = pytest.mark.no_torch


def test_an_unseeded_generator_is_fresh_wherever_an_import_would_make_it(notebook):
    notebook.install("dice", "import random\nrng, lazy = random.Random(), None")
    notebook.write("mine.py", "import random\nclass Noise: rng = random.Random()")
    notebook.run("""
        import dice, mine, random
        dice.lazy, own = random.Random(), random.Random()
        draw = lambda: [each.random() for each in (dice.rng, dice.lazy, mine.Noise.rng, own)]
        seen = [number for _ in range(3) for number in in_prepared_child(draw)]
        assert len({*seen, *draw()}) == 16
        for each in (dice.rng, dice.lazy, mine.Noise.rng, own):
            each.seed(2**100)
        same_in_child(draw)
    """)


@pytest.mark.parametrize(
    "make", ["random.Random", "np.random.default_rng", "np.random.RandomState"]
)
def test_a_librarys_generator_that_an_object_also_holds_stays_one(notebook, make):
    name = f"faking_{make.rpartition('.')[2]}"
    notebook.install(
        name,
        f"""import random, numpy as np
shared = {make}()
class Fake:
    of_class = {make}(1)
    def __init__(self): self.own, self.draw = shared, self.of_class.random
""",
    )
    notebook.run(f"""
        import random, numpy as np, {name} as faking
        fake = faking.Fake()
        look = lambda: (fake.own is faking.shared, fake.draw(), faking.Fake.of_class.random())
        for _ in range(2):
            assert in_prepared_child(look) == look()
        assert in_prepared_child(lambda: fake.own.random()) != fake.own.random()
        fake.own = faking.shared = {make}(2)
        assert in_prepared_child(look) == look()
        assert in_prepared_child(lambda: fake.own.random()) == fake.own.random()
        faking.shared = {make}(3)
        assert in_prepared_child(look) == look()
    """)


def test_a_sink_that_a_library_feeds_through_a_queue_gets_the_childs_messages(notebook):
    notebook.install(
        "queued",
        """import threading
sinks = {}
class Sink:
    def __init__(self, context): self.queue, self.thread = context.SimpleQueue(), threading.Thread()
    def __getstate__(self): return {"queue": self.queue}
def add(context): sinks[len(sinks)] = Sink(context)
spares = ()
def add_spare(context):
    global spares
    spares += (Sink(context),)
def log(text): [each.queue.put(text) for each in [*sinks.values(), *spares]]
""",
    )
    notebook.run("""
        import queued
        queued.add(mp); queued.add_spare(mp)
        in_child(lambda: queued.log("hello"))
        for sink in (queued.sinks.pop(0), *queued.spares):
            assert not sink.queue.empty() and sink.queue.get() == "hello"
    """)
    if sys.platform != "win32":
        printed = notebook.run("""
            queued.add(mp.get_context("fork"))
            in_child(lambda: queued.log("hello"))
            queued.sinks.clear()
        """)
        assert "queued.sinks[0]" in printed and "fork" in printed


@pytest.mark.parametrize(
    ("name", "first", "copy", "read"),
    [
        ("table", "dict(ids=IDS, gain=1)", "{**state, 'gain': gain}", "state['gain']"),
        ("listing", "[IDS, 1]", "[IDS, gain]", "state[1]"),
        (
            "nested",
            "{'a': dict(ids=IDS, gain=1)}",
            "{'a': {'ids': IDS, 'gain': gain}}",
            "state['a']['gain']",
        ),
        ("record", "Config(IDS, 1)", "dataclasses.replace(state, gain=gain)", "state.gain"),
        ("defaults", "DEFAULTS", "dataclasses.replace(state, gain=gain)", "state.gain"),
        ("pair", "(IDS, 1)", "(state[0], gain)", "state[1]"),
        ("unset", "None", "Config(IDS, gain)", "(state or DEFAULTS).gain"),
    ],
)
def test_what_a_library_replaces_with_an_edited_copy_arrives_at_every_start(
    notebook, name, first, copy, read
):
    notebook.install(
        f"copying_{name}",
        f"""import dataclasses
@dataclasses.dataclass
class Config:
    ids: object
    gain: int
IDS = (n for n in ())  # which no pickle can hold
DEFAULTS = Config(IDS, 1)
state = {first}
def amplify(factor):
    global state
    gain = {read} * factor
    state = {copy}
def read(): return {read}
""",
    )
    printed = notebook.run(f"""
        import copying_{name} as copying
        for factor in (2, 3, 5):
            assert in_prepared_child(copying.read) == copying.read()
            copying.amplify(factor)
        assert in_child(copying.read) == 30
    """)
    assert not printed


def test_a_new_object_holds_the_childs_own_handle_or_is_named_in_a_notice(notebook):
    notebook.install(
        "holding",
        """HANDLES = {0: (n for n in ())}
state = None
def configure(how):
    global state
    state = {"handle": HANDLES[0], "how": how}
def read(): return state and (state["handle"] is HANDLES[0], state["how"](-2))
""",
    )
    assert not notebook.run("""
        import holding
        holding.configure(abs)
        assert in_prepared_child(holding.read) == (True, 2)
    """)
    printed = notebook.run("""
        holding.configure(lambda n: n)
        assert in_prepared_child(holding.read) is None
        holding.state = None
    """)
    assert "holding.state" in printed and "generator" in printed


def test_an_unseeded_generator_in_a_cache_is_fresh_too(notebook):
    notebook.run("""
        import functools, random
        get = functools.cache(lambda: random.Random())
        draw = lambda: get().random()
        assert len({draw(), in_prepared_child(draw), in_prepared_child(draw), draw()}) == 4
    """)


def test_an_unseeded_generator_among_the_arguments_is_copied_as_fork_and_stock_spawn_do(notebook):
    notebook.run("""
        import random
        rng = random.Random()
        def write(given):
            pathlib.Path("drawn").write_text(repr([given.random(), rng.random()]))
        child = mp.Process(target=write, args=(rng,))
        child.start(); child.join()
        assert pathlib.Path("drawn").read_text() == repr([rng.random(), rng.random()])
    """)


@pytest.mark.skipif("not hasattr(__import__('os'), 'fork')")
def test_fork_hooks_run_after_the_state_has_arrived(notebook):
    source = """
        import os
        pending, sessions = [], None
        os.register_at_fork(after_in_child=pending.clear)
        def connect():
            global sessions
            sessions = ["parent's"]
            os.register_at_fork(after_in_child=sessions.clear)
    """
    notebook.install("outbox", source)
    notebook.write("my_outbox.py", source)
    notebook.run("""
        import my_outbox, outbox
        for module in (outbox, my_outbox):
            module.pending.append(1); module.connect()
        look = lambda: [(each.pending, each.sessions) for each in (outbox, my_outbox)]
        assert in_child(look) == in_prepared_child(look) == [([], [])] * 2
    """)


def test_a_check_of_the_pid_fires_unless_it_would_refuse_to_work(notebook):
    notebook.install(
        "owned", "import os\npid = os.getpid()\ndef is_home(): return pid == os.getpid()"
    )
    notebook.install(
        "unforkable",
        """
        import os
        pid = os.getpid()
        def work():
            if pid != os.getpid():
                raise RuntimeError("use spawn")
            return "worked"
        """,
    )
    notebook.run("""
        import owned, unforkable
        assert in_child(lambda: (owned.is_home(), unforkable.work())) == (False, "worked")
    """)


def test_a_number_that_equals_the_id_of_a_thread_or_process_is_still_a_number(notebook):
    """Windows numbers its threads from 4 up, so a large table has every such id in it."""
    notebook.install(
        "vocabulary",
        """
        ids = list(range(40_000))
        words, numbers, added = {n: f"w{n}" for n in ids}, {f"w{n}": n for n in ids}, {}
        longest = 512
        """,
    )
    assert not notebook.run("""
        import threading, vocabulary as v
        own = threading.get_ident() % 2**32
        v.longest = v.added["new"] = own
        is_whole = lambda: (
            v.ids == [*range(40_000)] == [*v.words] == [*v.numbers.values()], v.longest, v.added
        )
        for _ in range(2):
            assert in_child(is_whole) == (True, own, {"new": own})
    """)


def test_a_library_that_notes_its_thread_finds_itself_on_it(notebook):
    notebook.install(
        "affine",
        """
        from threading import get_ident
        importer, owner, is_started = get_ident(), None, False
        def is_at_home():
            global owner, is_started
            if not is_started:
                owner, is_started = get_ident(), True
            return importer == get_ident(), owner == get_ident()
        """,
    )
    assert not notebook.run("""
        import affine
        assert same_in_child(affine.is_at_home) == in_child(affine.is_at_home) == (True, True)
    """)


def test_a_registration_with_a_librarys_abstract_class_holds(notebook):
    notebook.install("shapes", "import abc\nclass Shape(abc.ABC): pass")
    notebook.run("""
        import shapes
        shapes.Shape.register(complex)
        assert in_child(lambda: in_child(lambda: isinstance(1j, shapes.Shape)))
    """)


def test_a_childs_exit_handler_removes_its_own_temp_folder_and_not_the_notebooks(notebook):
    notebook.install(
        "scratch",
        """
        import atexit, shutil, tempfile
        folder = tempfile.mkdtemp()
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True))
        """,
    )
    notebook.run("""
        import scratch
        for _ in range(3):
            assert in_prepared_child(lambda: scratch.folder) == scratch.folder
            assert os.path.isdir(scratch.folder)
    """)


def test_a_stored_hash_stays_the_childs_own(notebook):
    notebook.install(
        "symbols",
        """
        class Symbol:
            def __init__(self, name): self.name, self.key = name, hash(name)
        x = Symbol("x")
        """,
    )
    notebook.run("import symbols\nassert in_child(lambda: symbols.x.key == hash('x'))")


@pytest.mark.skipif("not hasattr(__import__('signal'), 'SIGUSR1')")
def test_what_a_module_of_the_users_registered_holds(notebook):
    notebook.write(
        "plumbing.py",
        """
        import csv, os, signal
        def _set_up():
            signal.signal(signal.SIGUSR1, lambda *_: heard.append("signal"))
            csv.register_dialect("plumbed", delimiter="|")
        _set_up()
        heard, source = [], os.open(__file__, os.O_RDONLY)
        def look():
            signal.raise_signal(signal.SIGUSR1)
            return heard, next(csv.reader(["a|b"], "plumbed")), os.pread(source, 7, 0)
        """,
    )
    notebook.run("""
        import plumbing, signal
        try:
            assert in_prepared_child(plumbing.look) == (["signal"], ["a", "b"], b"\\nimport")
        finally:
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    """)


def test_later_globals_are_sent_with_a_class_that_its_base_lists(notebook):
    notebook.run("""
        class Format:
            known = []
            def __init_subclass__(cls): Format.known.append(cls)
        class Plain(Format): pass
        LIMIT = 3
        same_in_child(lambda: (Plain.known[0].__name__, LIMIT))
    """)


def test_a_librarys_table_that_a_cell_has_imported_is_still_the_librarys(notebook):
    notebook.install("kinds", "TABLE = {'tea': 1}\ndef count(): return len(TABLE)")
    notebook.run("""
        from kinds import TABLE, count
        def write():
            TABLE["jam"] = 2
            pathlib.Path("count").write_text(str(count()))
        child = mp.Process(target=write)
        child.start(); child.join()
        assert pathlib.Path("count").read_text() == "2"
    """)


def test_classes_that_are_found_only_as_subclasses_come_in_their_order(notebook):
    notebook.install("codec_base", "class Codec: pass\ndef known(): return Codec.__subclasses__()")
    notebook.run("""
        import codec_base
        class Own: pass
        class B(codec_base.Codec, Own): pass
        class A(codec_base.Codec, Own): pass
        names = lambda classes: [each.__name__ for each in classes]
        assert in_child(lambda: names(codec_base.known())) == ["B", "A"]
        assert in_child(lambda: (A, names(Own.__subclasses__())))[1] == ["B", "A"]
    """)


def test_each_child_reads_a_file_that_an_import_opened_from_its_start(notebook):
    notebook.install("ledger", "source = open(__file__)")
    notebook.run("""
        import ledger
        lines = [in_prepared_child(lambda: ledger.source.readline()) for _ in range(3)]
        assert lines == ["source = open(__file__)"] * 3
    """)


def test_a_singleton_that_its_class_holds(notebook):
    notebook.run("""
        class Settings:
            _instance = None
            def __new__(cls):
                cls._instance = cls._instance or super().__new__(cls)
                return cls._instance
        held = Settings()
        held.size = 64
        assert in_child(lambda: (held is Settings(), Settings().size)) == (True, 64)
    """)


def test_a_filter_for_a_warning_of_the_users_or_of_a_library_yet_to_be_imported(notebook):
    notebook.install("lossy", "class Lossy(UserWarning): pass")
    notebook.run("""
        import lossy, warnings
        class Own(UserWarning): pass
        def look():
            kinds = [each[2].__name__ for each in __import__("lossy") and warnings.filters]
            return kinds[:3]
        with warnings.catch_warnings():
            for kind in (Own, lossy.Lossy, BytesWarning):
                warnings.simplefilter("error", kind)
            assert in_child(look) == ["BytesWarning", "Lossy", "Own"]
    """)


def test_a_librarys_cache_does_not_bring_a_class_that_the_child_has_no_use_for(notebook):
    notebook.install(
        "inspector", "import functools\nname_of = functools.cache(lambda cls: cls.__name__)"
    )
    notebook.run("""
        import inspector
        class Model: pass
        inspector.name_of(Model)
        assert in_child(lambda: inspector.name_of.cache_info().currsize) == 0
    """)


def test_a_notice_is_for_what_a_setter_was_given_and_not_for_what_a_library_made(notebook):
    notebook.install(
        "runner",
        """
        _source = _pool = None
        def use(source):
            global _source
            _source = source
        def start(count):
            global _pool
            _pool = (n for n in range(count))
        """,
    )
    assert not notebook.run("import runner\nrunner.start(2)\n_ = in_child(int)")
    printed = notebook.run("runner.use(n for n in ())\n_ = in_child(int)\nrunner.use(None)")
    assert printed.count("nbsafeloader: ") == 1 and "runner._source" in printed


def test_an_import_that_the_notebook_has_made_leaves_a_childs_variables_alone(notebook):
    source = "import os\nos.environ['FOLDERS'] = os.environ.get('FOLDERS', '') + ':' + __name__"
    notebook.install("extender", source)
    notebook.install("late_extender", source)
    notebook.run("""
        import extender
        def look():
            import extender, late_extender
            return os.environ["FOLDERS"]
        assert in_child(look) == ":extender:late_extender"
    """)


@pytest.mark.parametrize("kind", ["float", "lambda text: float(text)"])
def test_a_weak_table_may_give_an_argument_code(notebook, kind):
    notebook.install(
        "typed", "import weakref\nkinds = weakref.WeakKeyDictionary()\nclass Column: pass"
    )
    notebook.run(f"""
        import typed
        typed.kinds[column := typed.Column()] = {kind}
        def write(given): pathlib.Path("seen").write_text(repr(typed.kinds.get(given, str)("1")))
        child = mp.Process(target=write, args=(column,))
        child.start(); child.join()
        assert pathlib.Path("seen").read_text() == "1.0"
    """)


def test_an_assignment_that_has_not_run_changes_nothing(notebook):
    notebook.install(
        "shaker",
        """
        import numpy as np
        rng = np.random.default_rng()
        class Noise:
            R = np.random.RandomState()
            def add(self): pass
        noise = Noise()
        """,
    )
    notebook.run("""
        import shaker
        def never():
            shaker.rng.bit_generator.state = shaker.noise.R = shaker.noise.add = None
        draw = lambda: (shaker.rng.random(), not vars(shaker.noise))
        first, second = in_child(draw), in_child(draw)
        assert first[0] != second[0] and first[1]
    """)


def test_a_librarys_array_differs_by_its_mask_and_its_buffer_changes_in_place(notebook):
    notebook.install(
        "buffers",
        """
        import ctypes, numpy as np
        valid, name = np.ma.array([1, 2], mask=[0, 0]), ctypes.create_string_buffer(b"abc")
        address = ctypes.addressof(name)
        """,
    )
    notebook.run("""
        import buffers, ctypes, numpy as np
        buffers.valid, buffers.name.value = np.ma.array([1, 2], mask=[0, 1]), b"xyz"
        same_in_child(lambda: (buffers.valid.tolist(), buffers.name.value))
        if buffers.address > 2**32:  # Wine's are lower, and pass for numbers
            same_in_child(lambda: ctypes.string_at(buffers.address))
    """)


def test_an_imports_exit_handler_is_quiet_when_an_earlier_child_has_run_it(notebook):
    notebook.install(
        "tidy", "import atexit, os, tempfile\natexit.register(os.rmdir, tempfile.mkdtemp())"
    )
    assert not notebook.run(
        "import tidy\nfor _ in range(3): in_prepared_child(lambda: tidy.os.sep)"
    )
    printed = notebook.run("_ = in_child(lambda: tidy.atexit.register(os.rmdir, 'absent') and 0)")
    assert "FileNotFoundError" in printed


def test_a_start_that_is_pickled_twice_keeps_nothing_in_a_weak_table(notebook):
    notebook.install(
        "named", "import weakref\nknown = weakref.WeakValueDictionary()\nclass Item: pass"
    )
    notebook.run("""
        import gc, named
        item = named.known["a"] = named.Item()
        rows = [[n, 0.5] for n in range(5000)] + [[float("nan")]]
        gc.disable()
        try:
            (child := mp.Process(target=id, args=(rows,))).start(); child.join()
            del item
            assert not named.known
        finally:
            gc.enable()
    """)


def test_a_librarys_instance_that_is_given_a_class_of_the_users(notebook):
    notebook.install("recast", "class Loader:\n    size = 1\ndefault = Loader()")
    notebook.run("""
        import recast
        read = lambda: recast.default.size
        assert same_in_child(read) == 1
        class Mine(recast.Loader): size = 2
        recast.default.__class__ = Mine
        assert same_in_child(read) == 2
        recast.default.__class__ = recast.Loader
    """)


def test_ellipsis_is_a_value_like_any_other(notebook):
    notebook.install("slicing", "default, usual, axes = None, ..., {'rows': 0}")
    notebook.run("""
        import slicing
        look = lambda: (vars(slicing).get("default", "gone"), hasattr(slicing, "usual"), slicing.axes)
        slicing.default = slicing.axes["rows"] = slicing.axes["rest"] = ...
        same_in_child(look)
        del slicing.usual
        same_in_child(look)
    """)
