"""Patches, callbacks, and what an import registers."""

from .idiom import FILES, Idiom

IDIOMS = [
    Idiom(
        "patched_function",
        """
        def decode(x): return x
        def observe(): return decode(1)
        """,
        (
            "decode = lambda x: x + $number",
            "original = decode\ndecode = functools.wraps(original)(lambda x: original(x) * $number)",
            "decode = functools.partial(max, $number)",
        ),
    ),
    Idiom(
        "patched_method",
        """
        class Loader:
            def load(self): return 1
            @staticmethod
            def version(): return 1
        default_loader = Loader()
        def observe(): return Loader().load(), default_loader.load(), Loader.version()
        """,
        (
            "Loader.load = lambda self: $number",
            "Loader.version = staticmethod(lambda: $number)",
            "default_loader.load = types.MethodType(lambda self: $number, default_loader)",
            "class Mine(Loader):\n    def load(self): return $number\ndefault_loader.__class__ = Mine",
        ),
    ),
    Idiom(
        "callbacks",
        """
        listeners = []
        def observe(): return listeners
        """,
        (
            "listeners.append(lambda x: x + $number)",
            "class Mine:\n    def heard(self, x): return $number\nlisteners.append(Mine().heard)",
            "listeners.clear()",
        ),
    ),
    Idiom(
        "callback_reads_a_global",
        """
        hook = None
        def observe(): return hook
        """,
        cell_changes=("rate = 1\nhook = lambda x: x * rate\nrate = $number",),
    ),
    Idiom(
        "log_handler",
        """
        class Keep(logging.Handler):
            def emit(self, record): lines.append(self.format(record))
        lines, log = [], logging.getLogger("$tag")
        log.propagate = False
        log.addHandler(Keep())
        def observe():
            log.error("item")
            return lines
        """,
        (
            "log.addHandler(Keep())",
            "log.handlers[0].setFormatter(logging.Formatter('$number %(message)s'))",
            "log.addFilter(lambda record: False)",
        ),
    ),
    Idiom(
        "logger_of_the_module",
        """
        class Keep(logging.Handler):
            def emit(self, record): lines.append(self.format(record))
        lines, log, _ready = [], logging.getLogger(__name__), False
        log.addHandler(Keep())
        def set_up():
            global _ready
            if not _ready:
                log.addHandler(Keep())
                _ready = True
        def observe():
            set_up()
            log.error("item")
            return lines, log.propagate
        """,
        (
            "set_up()",
            "log.addHandler(Keep())",
            "log.handlers[0].setFormatter(logging.Formatter('$number %(message)s'))",
            "log.addFilter(lambda record: False)",
        ),
        places=FILES,
    ),
    Idiom(
        "copyreg",
        """
        class Point: pass
        def observe(): return type(copy.copy(Point())) is Point
        """,
        ("copyreg.pickle(Point, lambda point: (int, ($number,)))",),
        weight=0.5,
    ),
    Idiom(
        "codec_at_import",
        """
        codecs.register_error("$tag", lambda error: (mark, error.end))
        mark = "-"
        def observe(): return bytes([97, 255]).decode("ascii", "$tag")
        """,
        ("mark = '$number'",),
        places=FILES,
    ),
    Idiom(
        "dialect_at_import",
        """
        def _register(): csv.register_dialect("$tag", delimiter="|")
        _register()
        def observe(): return "$tag" in csv.list_dialects()
        """,
        places=FILES,
    ),
    Idiom(
        "signal_at_import",
        """
        signal.signal(signal.SIGUSR2, lambda number, frame: None)
        def observe(): return callable(signal.getsignal(signal.SIGUSR2))
        """,
        places=FILES,
        weight=0.5,
    ),
    Idiom(
        "emptied_at_fork",
        """
        pending = []
        os.register_at_fork(after_in_child=lambda: pending.clear())
        def observe():
            pending.append(0)
            return pending
        """,
        ("pending.append($value)",),
    ),
    Idiom(
        "emptied_by_pid",
        """
        _owner, pending = os.getpid(), []
        def observe():
            global _owner, pending
            if _owner != os.getpid():
                _owner, pending = os.getpid(), []
            pending.append(0)
            return pending
        """,
        ("pending.append($value)",),
    ),
    Idiom(
        "log_emptied_at_import",
        """
        pathlib.Path("$tag.log").write_text("")
        def observe(): return pathlib.Path("$tag.log").read_text()
        """,
        cell_changes=("observe()\npathlib.Path('$tag.log').write_text('$number')",),
        places=FILES[-1:],
        weight=0.5,
    ),
]
