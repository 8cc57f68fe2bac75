"""Set-up that runs once, and switches that look like its flags."""

from .idiom import Idiom

IDIOMS = [
    Idiom(
        "fills_a_table",
        """
        _loaded, formats = False, []
        def _load():
            global _loaded
            if not _loaded:
                formats.append($default)
                _loaded = True
        def observe():
            _load()
            return formats
        """,
        ("formats.append($value)", "_load()"),
    ),
    Idiom(
        "registers_in_c",
        """
        _initialised = False
        def _initialise():
            global _initialised
            codecs.register_error("$tag", lambda error: ("-", error.end))
            _initialised = True
        def observe():
            if not _initialised:
                _initialise()
            return bytes([97, 255]).decode("ascii", "$tag")
        """,
        ("_initialise()",),
    ),
    Idiom(
        "half_in_c",
        """
        _ready, separator = False, None
        def setup():
            global _ready, separator
            if _ready:
                return
            separator = "|"
            csv.register_dialect("$tag", delimiter=separator)
            _ready = True
        def observe():
            setup()
            return separator, next(csv.reader(["a|b"], "$tag"))
        """,
        ("setup()", "separator = '$number'"),
    ),
    Idiom(
        "on_a_class",
        """
        class Codec:
            registered = False
            @classmethod
            def ensure(cls):
                if not cls.registered:
                    csv.register_dialect("$tag", delimiter=";")
                    cls.registered = True
        def observe():
            Codec.ensure()
            return "$tag" in csv.list_dialects()
        """,
        ("Codec.ensure()",),
    ),
    Idiom(
        "in_a_dictionary",
        """
        _state = {"ready": False, "size": $default}
        def observe():
            if not _state["ready"]:
                csv.register_dialect("$tag", delimiter=";")
                _state["ready"] = True
            return "$tag" in csv.list_dialects(), _state["size"]
        """,
        ("_state['size'] = $value",),
    ),
    Idiom(
        "once_by_cache",
        """
        @functools.cache
        def _setup(): csv.register_dialect("$tag", delimiter=";")
        def observe():
            _setup()
            return "$tag" in csv.list_dialects()
        """,
        ("_setup()",),
    ),
    Idiom(
        "with_an_argument",
        """
        _started, _size = False, None
        def init(size=$default):
            global _started, _size
            if not _started:
                _started, _size = True, size
        def shutdown():
            global _started
            _started = False
        def observe():
            init()
            return _size
        """,
        ("init($value)", "shutdown()"),
    ),
    Idiom(
        "switch",
        """
        _enabled = False
        def enable():
            global _enabled
            if not _enabled:
                _enabled = True
        def disable():
            global _enabled
            _enabled = False
        def observe(): return _enabled
        """,
        ("enable()", "disable()"),
    ),
    Idiom(
        "wraps_once",
        """
        _patched = False
        def scale(x): return x
        def patch():
            global _patched, scale
            if not _patched:
                inner, _patched = scale, True
                scale = lambda x: 2 * inner(x)
        def observe():
            patch()
            return scale(1)
        """,
        ("patch()",),
    ),
    Idiom(
        "event",
        """
        stopping = threading.Event()
        def observe(): return stopping.is_set()
        """,
        ("stopping.set()", "stopping.clear()"),
    ),
]
