"""Tables that code adds to."""

from .idiom import FILES, LIBRARIES, Idiom

IDIOMS = [
    Idiom(
        "decorator",
        """
        _by_name = {"same": lambda x: x}
        def register(name):
            def add(function):
                _by_name[name] = function
                return function
            return add
        def observe(): return _by_name
        """,
        (
            "@register('add')\ndef add(x): return x + $number",
            "register('same')(functools.partial(max, $number))",
            "_by_name.pop('same', None)",
        ),
    ),
    Idiom(
        "copied_on_write",
        """
        _entries = {"ids": (n for n in ()), "levels": {"first": $default}}
        def enter(name, value):
            global _entries
            _entries = {**_entries, "levels": {**_entries["levels"], name: value}}
        def observe(): return _entries["levels"]
        """,
        ("enter('first', $value)", "enter('n$number', $value)"),
        places=LIBRARIES,
    ),
    Idiom(
        "init_subclass",
        """
        class Format:
            known = []
            def __init_subclass__(cls): Format.known.append(cls)
        class Plain(Format): level = 1
        def observe(): return [each.level for each in Format.known]
        """,
        ("class Mine(Format): level = $number", "Plain.level = $value"),
    ),
    Idiom(
        "metaclass",
        """
        class Meta(type):
            models = {}
            def __init__(cls, *args):
                super().__init__(*args)
                Meta.models[cls.key] = cls
        class Model(metaclass=Meta): key = 1
        def observe(): return [(key, each().key) for key, each in Meta.models.items()]
        """,
        ("class Mine(Model): key = $number",),
    ),
    Idiom(
        "subclasses",
        """
        class Handler: pass
        class Plain(Handler): level = 1
        def observe(): return [each.level for each in Handler.__subclasses__()]
        """,
        cell_changes=("class Mine(Handler): level = $number",),
    ),
    Idiom(
        "single_dispatch",
        """
        @functools.singledispatch
        def convert(value): return "other"
        def observe(): return convert(1), convert("a")
        """,
        ("convert.register(int, lambda x: $number)", "convert.register(str, lambda x: $number)"),
    ),
    Idiom(
        "abstract_class",
        """
        class Sample(abc.ABC): pass
        def observe(): return isinstance({}, Sample)
        """,
        ("Sample.register(dict)",),
        may_retire=True,
    ),
    Idiom(
        "weak_values",
        """
        _by_name = weakref.WeakValueDictionary()
        class Palette:
            def __init__(self, name, colours): self.colours, _by_name[name] = colours, self
        def observe(held): return {name: each.colours for name, each in _by_name.items()}
        """,
        ("held.append(Palette('roads', $value))",),
        # Not in a worker, where all that was sent lives until the job ends.
        ("kept = Palette('rivers', $value)", "held.clear()"),
        held="[]",
    ),
    Idiom(
        "weak_keys",
        """
        class Layer: pass
        notes = weakref.WeakKeyDictionary()
        def observe(held): return notes.get(held, "none")
        """,
        ("notes[held] = $value",),
        held="Layer()",
    ),
    Idiom(
        "default_dict",
        """
        ids = collections.defaultdict(int, tea=1)
        def observe(): return ids["tea"], ids["coffee"], ids.default_factory()
        """,
        ("ids.default_factory = lambda: $number", "ids['tea'] = $value", "ids.clear()"),
    ),
    Idiom(
        "ordered",
        """
        steps = collections.OrderedDict(crop=1, flip=2)
        search_path, recent = ["a", "b"], collections.deque([1], maxlen=2)
        def observe(): return steps, search_path, recent
        """,
        (
            "steps.move_to_end('crop')",
            "search_path.insert(0, '$number')",
            "search_path.reverse()",
            "recent.append($number)",
        ),
    ),
    Idiom(
        "set",
        """
        allowed = {"png", "jpg"}
        def observe(): return sorted(allowed)
        """,
        ("allowed.add('x$number')", "allowed.discard('png')"),
    ),
    Idiom(
        "counter",
        """
        _next_id = 0
        def observe():
            global _next_id
            _next_id += 1
            return _next_id
        """,
        ("_next_id = $number",),
    ),
    Idiom(
        "itertools_count",
        """
        _ids = itertools.count()
        def observe(): return next(_ids)
        """,
        ("_ids = itertools.count($number)",),
        may_retire=True,
    ),
    Idiom(
        "mime_types",
        "def observe(): return mimetypes.types_map.get('.$tag')",
        ("mimetypes.types_map['.$tag'] = 'x/$number'",),
        weight=0.5,
    ),
    Idiom(
        "plugin",
        """
        readers = ["plain"]
        def observe():
            import $plugin
            return readers
        """,
        # An import has its effect when a child makes it, so in a worker it must come first.
        ("import $plugin", "import $plugin\nreaders.append($number)"),
        ("readers.append($number)",),
        plugin="readers.append('plugin')",
        places=FILES,
    ),
]
