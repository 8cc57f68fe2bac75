"""Where a setting is kept."""

from .idiom import FILES, Idiom

IDIOMS = [
    Idiom(
        "global",
        """
        option = $default
        def set_option(value):
            global option
            option = value
        def observe(): return option
        """,
        ("option = $value", "set_option($value)", "set_option(None)", "set_option($default)"),
        weight=3,
    ),
    Idiom(
        "private_global",
        """
        _last_used = $default
        def configure(value):
            global _last_used
            previous, _last_used = _last_used, value
            return previous
        def observe(): return _last_used
        """,
        ("configure($value)",),
        weight=2,
    ),
    Idiom(
        "lazy_default",
        """
        size = None
        def set_size(value):
            global size
            size = value
        def observe():
            global size
            if size is None:
                size = $default
            return size
        """,
        ("size = $value", "set_size($value)", "size = None"),
        weight=2,
    ),
    Idiom(
        "sentinel_default",
        """
        _UNSET = object()
        _backend = _UNSET
        def use(value):
            global _backend
            _backend = value
        def reset(): use(_UNSET)
        def observe():
            if _backend is _UNSET:
                use($default)
            return _backend
        """,
        ("use($value)", "reset()"),
    ),
    Idiom(
        "random_default",
        """
        _seed = secrets.randbits(32) + 2**32
        def set_seed(value):
            global _seed
            _seed = value
        def observe(): return "random" if 2**32 <= _seed < 2**33 else _seed
        """,
        ("set_seed($number)", "set_seed(6364136223846793005 + $number)"),
    ),
    Idiom(
        "run_id",
        """
        run_id = uuid.uuid4().hex
        def observe(held): return held == run_id
        """,
        held="run_id",
    ),
    Idiom(
        "dictionary",
        """
        params = {"size": $default, "mode": "fast", "io": {"retries": 3}}
        def observe(): return params
        """,
        (
            "params['size'] = $value",
            "params['io']['retries'] = $value",
            "params.update(extra=$value)",
            "params.pop('mode', None)",
            "params['size'] = params.pop('size')",
        ),
        weight=2,
    ),
    Idiom(
        "class_attribute",
        """
        class Reader:
            limit = $default
        class FastReader(Reader): pass
        def observe(): return Reader().limit, FastReader().limit
        """,
        ("Reader.limit = $value", "FastReader.limit = $value"),
    ),
    Idiom(
        "dataclass",
        """
        @dataclasses.dataclass
        class Config:
            size: object
            tags: list = dataclasses.field(default_factory=list)
        config = Config($default)
        def observe(): return config.size, config.tags
        """,
        ("config.size = $value", "config.tags.append($number)", "config = Config($value)"),
    ),
    Idiom(
        "frozen_dataclass",
        """
        @dataclasses.dataclass(frozen=True, slots=True)
        class Config:
            size: object
        _config = Config($default)
        def update(**fields):
            global _config
            _config = dataclasses.replace(_config, **fields)
        def observe(): return _config.size
        """,
        ("update(size=$value)",),
    ),
    Idiom(
        "slots_and_property",
        """
        class Options:
            __slots__ = ("_level", "extra")
            def __init__(self): self._level = $default
            @property
            def level(self): return self._level
            @level.setter
            def level(self, value): self._level = value
        options = Options()
        def observe(): return options.level, getattr(options, "extra", "unset")
        """,
        ("options.level = $value", "options.extra = $value"),
    ),
    Idiom(
        "attribute_dict",
        """
        class Node(dict):
            __setattr__ = dict.__setitem__
            def __getattr__(self, key):
                if key not in self:
                    raise AttributeError(key)
                return self[key]
        cfg = Node(data=Node(size=$default))
        def observe(): return dict(cfg.data)
        """,
        ("cfg.data.size = $value", "cfg.data = Node(crop=$value)"),
    ),
    Idiom(
        "singleton",
        """
        class Settings:
            _instance = None
            def __new__(cls):
                if cls._instance is None:
                    cls._instance = super().__new__(cls)
                    cls._instance.size = $default
                return cls._instance
        def observe(): return Settings().size
        """,
        ("Settings().size = $value", "Settings._instance = None"),
    ),
    Idiom(
        "shared_dict",
        """
        class State:
            _shared = {}
            def __init__(self):
                self.__dict__ = self._shared
                self.__dict__.setdefault("size", $default)
        def observe(): return State().size
        """,
        ("State().size = $value",),
    ),
    Idiom(
        "cached_getter",
        """
        @functools.cache
        def get_settings(profile="default"): return types.SimpleNamespace(size=$default)
        def observe(): return get_settings().size, get_settings("test").size
        """,
        (
            "get_settings().size = $value",
            "get_settings('test').size = $value",
            "get_settings.cache_clear()",
        ),
    ),
    Idiom(
        "closure",
        """
        def _accessors(current):
            def put(value):
                nonlocal current
                current = value
            return (lambda: current), put
        get_mode, set_mode = _accessors($default)
        def observe(): return get_mode()
        """,
        ("set_mode($value)",),
    ),
    Idiom(
        "on_a_function",
        """
        def resize(size=$default, *, mode="nearest"): return size, mode, resize.hint
        resize.hint = None
        def observe(): return resize()
        """,
        (
            "resize.__defaults__ = ($value,)",
            "resize.__kwdefaults__['mode'] = $value",
            "resize.hint = $value",
        ),
    ),
    Idiom(
        "context_variable",
        """
        _mode = contextvars.ContextVar("mode", default=$default)
        def observe(): return _mode.get()
        """,
        ("_mode.set($value)",),
    ),
    Idiom(
        "thread_local",
        """
        _local = threading.local()
        def observe(): return getattr(_local, "mode", $default)
        """,
        ("_local.mode = $value", "vars(_local).clear()"),
    ),
    Idiom(
        "stack_of_scopes",
        """
        _scopes = [$default]
        class Scope:
            def __init__(self, value): self.value = value
            def __enter__(self): _scopes.append(self.value)
            def __exit__(self, *error): _scopes.pop()
        def observe(): return _scopes[-1], len(_scopes)
        """,
        ("Scope($value).__enter__()", "with Scope($value): pass"),
    ),
    Idiom(
        "layers",
        """
        _defaults, _overrides = {"size": $default}, {}
        options = collections.ChainMap(_overrides, _defaults)
        view = types.MappingProxyType(_overrides)
        def observe(): return options["size"], dict(view)
        """,
        ("options['size'] = $value", "_defaults['size'] = $value", "_overrides.clear()"),
    ),
    Idiom(
        "config_parser",
        """
        parser = configparser.ConfigParser()
        parser.read_dict({"data": {"size": "1"}})
        def observe(): return {name: dict(parser[name]) for name in parser}
        """,
        ("parser['data']['size'] = '$number'", "parser.read_dict({'more': {'crop': $number}})"),
    ),
    Idiom(
        "enum",
        """
        class Mode(enum.Enum):
            FAST, EXACT = 1, 2
        mode = Mode.FAST
        def observe(): return mode is Mode.EXACT, mode.name
        """,
        ("mode = Mode.EXACT", "mode = Mode.FAST"),
    ),
    Idiom(
        "module_getattr",
        """
        def __getattr__(name):
            if name != "lazy_$tag":
                raise AttributeError(name)
            return globals().setdefault(name, $default)
        def this(): return sys.modules[__name__]
        def observe(): return this().lazy_$tag
        """,
        ("this().lazy_$tag = $value",),
        places=FILES,
    ),
    Idiom(
        "variable_read_at_each_use",
        "def observe(): return os.environ.get('SIZE_$tag')",
        ("os.environ['SIZE_$tag'] = '$number'", "os.environ.pop('SIZE_$tag', None)"),
        may_retire=True,
        weight=0.5,
    ),
    Idiom(
        "variable_read_at_import",
        """
        size = os.environ.get("SIZE_$tag", "unset")
        def observe(): return size
        """,
        # An import reads it when a child makes that import, so in a worker it must come first.
        ("observe()\nos.environ['SIZE_$tag'] = '$number'",),
        ("os.environ['SIZE_$tag'] = '$number'",),
        may_retire=True,
        weight=0.3,
    ),
    Idiom(
        "variable_extended_at_import",
        """
        os.environ["SEARCH_$tag"] = os.environ.get("SEARCH_$tag", "") + ":plugins"
        def observe(): return os.environ["SEARCH_$tag"]
        """,
        cell_changes=("observe()\nos.environ['SEARCH_$tag'] = '$number'",),
        may_retire=True,
        weight=0.3,
    ),
    Idiom(
        "file_read_at_import",
        """
        size = pathlib.Path("$tag.cfg").read_text()
        def observe(): return size
        """,
        cell_changes=("pathlib.Path('$tag.cfg').write_text('$number')",),
        files=(("$tag.cfg", "1"),),
        may_retire=True,
        weight=0.5,
    ),
    Idiom(
        "upgraded",
        """
        __version__ = 1
        def observe(): return __version__
        """,
        cell_changes=(
            "with open('$file', 'a') as file: print('__version__ = $number', file=file)",
        ),
        places=FILES,
        is_imported_late=True,
        may_retire=True,
        weight=0.3,
    ),
    Idiom(
        "logger",
        """
        log = logging.getLogger("$tag")
        def observe(): return log.getEffectiveLevel(), log.isEnabledFor(40), log.propagate
        """,
        ("log.setLevel($number)", "log.propagate = False", "log.disabled = True"),
    ),
    Idiom(
        "warning_filter",
        """
        class Lossy(UserWarning): pass
        def observe():
            with warnings.catch_warnings(record=True) as shown:
                try:
                    warnings.warn("$tag", Lossy)
                except Lossy:
                    return "error"
            return len(shown)
        """,
        ("warnings.simplefilter('error', Lossy)", "warnings.filterwarnings('ignore', '$tag')"),
    ),
    Idiom(
        "decimal_context",
        """
        context = decimal.Context(prec=5)
        def observe(): return context.divide(1, 3)
        """,
        ("context.prec = $number", "context.rounding = decimal.ROUND_UP"),
        may_retire=True,
    ),
    Idiom(
        "array_in_place",
        """
        weights = np.ones(4, "float32")
        first = weights[:2]
        def observe(): return weights, first
        """,
        ("weights[0] = $number", "first[1] += $number", "weights = weights * $number"),
    ),
    Idiom(
        "buffer_in_place",
        """
        table, levels, text = bytearray(3), array.array("i", [0, 0]), io.StringIO()
        def observe(): return table, levels, text
        """,
        ("table[0] = $number", "levels[1] = $number", "text.write('$number')"),
    ),
]
