"""What a dataset holds, and what that shares with a module."""

from .idiom import Idiom

IDIOMS = [
    Idiom(
        "attribute",
        "def observe(held): return held",
        ("held = $value",),
        held="$default",
        weight=2,
    ),
    Idiom(
        "edited_in_place",
        """
        def observe(held):
            held[0].append(len(held[0]))
            return held[1]
        """,
        ("held[1].append($value)",),
        held="[[]] * 2",
    ),
    Idiom(
        "sentinel",
        """
        MISSING = object()
        def observe(held): return held is MISSING
        """,
        held="MISSING",
    ),
    Idiom(
        "shares_an_object",
        """
        class Config: size = $default
        config = Config()
        def observe(held): return held is config, held.size, config.size
        """,
        ("config.size = $value", "held.size = $value", "config = Config()"),
        held="config",
    ),
    Idiom(
        "shares_a_dictionary",
        """
        params = {"size": $default}
        def observe(held): return held, params
        """,
        ("params['size'] = $value", "held['size'] = $value"),
        held="params",
    ),
    Idiom(
        "shares_its_dict",
        """
        class Options: pass
        def with_fields(options): return options, vars(options)
        def observe(held): return getattr(held[0], "size", None), held[1]
        """,
        ("held[0].size = $value", "held[1]['size'] = $value"),
        held="with_fields(Options())",
        weight=0.5,
    ),
    Idiom(
        "enum_member",
        """
        Label = enum.IntEnum("Label", "CAT DOG", module=__name__)
        def observe(held): return held is Label.DOG, held.name
        """,
        ("held = Label.CAT",),
        held="Label.DOG",
    ),
    Idiom(
        "set_of_labels",
        """
        def with_order(labels): return labels, list(labels)
        def observe(held): return list(held[0]) == held[1]
        """,
        ("held = with_order({f'label {n}' for n in range(10 + $number)})",),
        held="with_order(set('cat dog owl bee ant elk fox hen yak emu'.split()))",
    ),
    Idiom(
        "nan_as_a_key",
        """
        def observe(held): return held.get(math.nan), math.nan in list(held)
        """,
        ("held[math.nan] = $number",),
        held="{math.nan: 1, 'tea': 2}",
    ),
    Idiom(
        "iterator",
        "def observe(held): return next(held)",
        ("held = itertools.cycle([$number, 0, 1])", "held = map(abs, range($number, 999))"),
        held="iter(range(999))",
    ),
    Idiom(
        "subclass_with_attributes",
        """
        class Labels(collections.Counter): pass
        def observe(held): return dict(held), vars(held)
        """,
        ("held.split = $value", "held['cat'] += $number"),
        held="Labels(cat=1)",
    ),
    Idiom(
        "array_and_view",
        """
        def with_view(whole): return whole, whole[1:]
        def observe(held):
            held[0][1] += 1
            return held
        """,
        ("held[1][0] = $number",),
        held="with_view(np.arange(4))",
    ),
]
