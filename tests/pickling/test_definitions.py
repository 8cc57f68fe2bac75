"""Classes, functions and modules arrive as they stand."""

import sys

import pytest


def test_slots_descriptors_and_super(notebook):
    notebook.run("""
        class Named:
            def __set_name__(self, owner, name): self.name = name
            def __get__(self, instance, owner): return self.name
        class Point:
            __slots__ = ("x", "__hidden")
            label = Named()
            def __init__(self): self.x, self.__hidden = 1, 2
            def total(self): return self.x + self.__hidden
        class Shifted(Point):
            __slots__ = ()
            def total(self): return super().total() + 10
        point = Shifted()
        found = same_in_worker(lambda: (point.total(), point.label, hasattr(point, "__dict__")))
        assert found == (13, "label", False)
    """)


def test_metaclasses_and_hooks_do_not_run_again(notebook):
    notebook.run("""
        made = []
        class Meta(type):
            def __new__(meta, name, bases, members, **options):
                made.append(name)
                return super().__new__(meta, name, bases, members, **options)
        class Base(metaclass=Meta):
            kinds = {}
            def __init_subclass__(cls, key): Base.kinds[key] = cls
        class Cat(Base, key="cat"): pass
        found = same_in_worker(lambda: (list(made), Base.kinds["cat"] is Cat, type(Cat) is Meta))
        assert found == (["Base", "Cat"], True, True)
    """)


def test_a_functions_attributes_do_not_override_its_slots(notebook):
    notebook.run("""
        def scale(x, *, by=2): return x * by
        vars(scale).update(__kwdefaults__=None, unit="px")
        assert in_worker(lambda: (scale(3), scale.unit)) == (6, "px")
    """)


def test_an_instance_in_a_definition_can_use_globals_as_it_loads(notebook):
    notebook.run("""
        NAMES = {1: "cat"}
        def name_of(number): return NAMES[number]
        class Label:
            def __getstate__(self): return 1
            def __setstate__(self, number): self.name = name_of(number)
        class Config:
            label = Label()
        def read(default=Label()): return default.name, Config.label.name
        assert in_worker(read) == ("cat", "cat")
    """)


def test_enums_of_every_kind(notebook):
    notebook.run("""
        import enum
        class Colour(str, enum.Enum):
            RED = "r"
        class Right(enum.IntFlag):
            READ = 1
            WRITE = 2
        class Planet(enum.Enum):
            EARTH = (5.9, 6.3)
            def __init__(self, mass, radius): self.mass = mass
        both = Right.READ | Right.WRITE
        found = same_in_worker(lambda: (Colour("r"), Colour.RED.upper(), both, Planet.EARTH.mass))
        assert found[0] is Colour.RED and found[2] is both
    """)


def test_typing_and_dataclass_machinery(notebook):
    notebook.run("""
        import abc, ctypes, dataclasses, typing
        Id = typing.NewType("Id", int)
        class Row(typing.NamedTuple):
            id: Id
            tag: str = "x"
        class Options(typing.TypedDict):
            size: int
        @typing.runtime_checkable
        class Sized(typing.Protocol):
            def size(self): ...
        @dataclasses.dataclass(frozen=True, slots=True)
        class Config:
            row: "Row" = Row(1)
            tags: list = dataclasses.field(default_factory=list)
        class Shape(abc.ABC):
            pass
        Shape.register(Config)
        class Pair(ctypes.Structure):
            _fields_ = [("a", ctypes.c_int), ("b", ctypes.c_double)]
        same_in_worker(lambda: (
            Config(), dataclasses.asdict(Config()), typing.get_type_hints(Config)["row"], Id(3),
            Options(size=1), isinstance(1, Sized), isinstance(Config(), Shape), Pair(1, 2.5).b,
        ))
    """)


def test_an_object_that_answers_for_every_attribute(notebook):
    notebook.run("""
        np.savez("arrays.npz", ramp=np.arange(3))
        arrays = np.load("arrays.npz")
        same_in_worker(lambda: arrays.f.ramp.tolist())
    """)


def test_autograd_functions_and_tensor_subclasses(notebook):
    notebook.run("""
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(context, x): return x * 2
            @staticmethod
            def backward(context, grad): return grad * 7
        class Image(torch.Tensor): pass
        image = torch.ones(2).as_subclass(Image)
        def gradient():
            x = torch.ones((), requires_grad=True)
            Double.apply(x).backward()
            return x.grad.item()
        assert same_in_worker(gradient) == 7
        assert type(in_worker(lambda: image + 1)) is Image
    """)


def test_functions_imported_from_random_follow_the_workers_seed(notebook):
    notebook.run("""
        from random import random, randint
        from numpy.random import rand
        draws = values(Calls(lambda _: (random(), randint(0, 2**60), rand())))
        assert len({*draws[0], *draws[1]}) == 6
    """)


def test_a_long_chain_of_helpers_and_a_long_linked_list(notebook):
    notebook.run("""
        def step0(): return 0
        for n in range(1, 600):
            exec(f"def step{n}(): return step{n - 1}() + 1")
        class Node:
            def __init__(self, next): self.next = next
        head = None
        for _ in range(5000):
            head = Node(head)
        def length(node):
            count = 0
            while node: node, count = node.next, count + 1
            return count
        assert in_worker(lambda: (step599(), length(head))) == (599, 5000)
    """)


def test_a_worker_unpickles_a_file_of_notebook_objects(notebook):
    notebook.run("""
        import pickle
        class Record:
            def score(self): return BONUS
        BONUS = 5
        pathlib.Path("record").write_bytes(pickle.dumps(Record()))
        assert in_worker(lambda: pickle.loads(pathlib.Path("record").read_bytes()).score()) == 5
    """)


def test_a_large_value_found_only_by_string_is_a_placeholder(notebook):
    notebook.run("TABLE = np.ones(10**6)")
    error = notebook.fail('in_worker(lambda: globals()["TABLE"].sum())')
    assert "TABLE is of type ndarray" in error and "Use the variable directly" in error


def test_a_helper_package_is_not_run_again(notebook):
    notebook.write("tools_a/__init__.py", "open('runs', 'a').write('x')\nfrom . import sizes\n")
    notebook.write("tools_a/sizes.py", "SIZE = 1\ndef late():\n from .late import N\n return N\n")
    notebook.write("tools_a/late.py", "N = 9")
    notebook.run("""
        import tools_a
        tools_a.sizes.SIZE = 2
        def read():
            from tools_a.sizes import SIZE, late
            return SIZE, late()
        assert in_worker(read) == (2, 9) and pathlib.Path("runs").read_text() == "x"
    """)


def test_a_helper_whose_state_cannot_be_sent_is_imported(notebook):
    notebook.write(
        "tools_b.py",
        """
        from concurrent.futures import ThreadPoolExecutor
        POOL, SIZE = ThreadPoolExecutor(1), 1
        class Sizer:
            factor = 1
            def size(self): return POOL.submit(lambda: SIZE * self.factor).result()
        """,
    )
    notebook.run("""
        import tools_b
        tools_b.SIZE, tools_b.Sizer.factor, sizer = 3, 5, tools_b.Sizer()
        assert in_worker(lambda: (sizer.size(), type(sizer))) == (15, tools_b.Sizer)
    """)


@pytest.mark.no_torch
def test_an_excluded_helper_is_imported_afresh(notebook):
    notebook.write("tools_c.py", "SIZE = 1")
    notebook.run("""
        import tools_c
        tools_c.SIZE = 2
        %config NBSafeLoader.exclude = "tools_c"
        try:
            assert in_child(lambda: tools_c.SIZE) == 1
        finally:
            %config NBSafeLoader.exclude = None
    """)


def test_sampler_keys_of_a_notebook_type(notebook):
    notebook.run("""
        import collections
        Key = collections.namedtuple("Key", "row")
        assert values(Calls(lambda key: key), sampler=[Key(3), Key(1)]) == [Key(3), Key(1)]
    """)


def test_datapipes_with_lambdas_and_an_open_writer(notebook):
    notebook.run("""
        from torch.utils.data.datapipes.iter import IterableWrapper
        log = open("log", "w")
        print("kept", file=log, flush=True)
        pipe = IterableWrapper(range(4)).sharding_filter().map(lambda n: n * 2 if log else 0)
        assert values(pipe) == [0, 2, 4, 6] and pathlib.Path("log").read_text() == "kept\\n"
    """)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in 3.12")
def test_type_parameters(notebook):
    notebook.run("""
        type Rows = list[int]
        class Box[T]:
            def first[U](self, rows: Rows, default: U) -> T | U: return rows[0]
        assert same_in_worker(lambda: Box[int]().first([4], None)) == 4
    """)


def test_ctypes_values_keep_their_types(notebook):
    notebook.run("""
        import ctypes
        class Triple(ctypes.Array):
            _type_, _length_ = ctypes.c_int, 3
        class Node(ctypes.Structure): pass
        Node._fields_ = [("gains", ctypes.c_float * 2), ("next", ctypes.POINTER(Node))]
        name, triple, grid = ctypes.create_string_buffer(b"scan"), Triple(1, 2, 3), (ctypes.c_int * 2 * 2)((1, 2), (3, 4))
        same_in_worker(lambda: (name.value, list(triple), grid[1][0], type(grid) is ctypes.c_int * 2 * 2))
        same_in_worker(lambda: list(Node(next=ctypes.pointer(Node((0.5, 2)))).next[0].gains))
    """)


def test_a_librarys_class_whose_module_was_never_imported_goes_by_name(notebook):
    notebook.run("""
        rows = np.zeros(2, [("id", "i4")]).view(np.recarray)
        assert in_worker(lambda: type(rows) is np.recarray)
    """)


def test_a_class_stays_registered_with_a_librarys_abstract_class(notebook):
    notebook.run("""
        from collections.abc import Sequence
        class Window: pass
        assert not in_worker(lambda: isinstance(Window(), Sequence))
        Sequence.register(Window)
        assert in_worker(lambda: isinstance(Window(), Sequence))
    """)


@pytest.mark.no_torch
def test_an_abstract_class_that_was_never_set_up_has_no_registrations(notebook):
    """`with_metaclass` leaves one until a collection, and a thread that imports has one briefly."""
    notebook.run("""
        import abc
        class Shape(abc.ABC): pass
        class Window: pass
        Shape.register(Window)
        bare = type.__new__(abc.ABCMeta, "temporary_class", (), {"__module__": "six"})
        same_in_child(lambda: isinstance(Window(), Shape))
    """)


@pytest.mark.no_torch
def test_a_member_that_its_enum_no_longer_holds_keeps_its_name(notebook):
    notebook.run("""
        import enum
        old = enum.IntEnum("Pet", "CAT DOG").CAT
        class Pet(enum.IntEnum):
            BIRD, CAT = 1, 2
        old.__class__, kept = Pet, [old]  # as %autoreload does
        same_in_child(lambda: (old.name, old + 0, kept[0] is old, old is Pet.BIRD, Pet(1).name))
    """)


@pytest.mark.no_torch
def test_a_text_that_a_library_evaluates_brings_the_globals_that_it_names(notebook):
    notebook.run("""
        install("formulas", "import sys\\ndef evaluate(text): return eval(text, sys._getframe(1).f_globals)")
        import formulas
        WEIGHTS = bytes(2 * 10**6)
        same_in_child(lambda: formulas.evaluate("len(WEIGHTS) + 1"))
    """)


def test_a_tensor_with_a_grad_fn_arrives_without_its_graph(notebook):
    notebook.run("""
        weight = torch.ones(2, requires_grad=True)
        features = weight * 3
        features.label, values_of = "kept", features.detach()
        def look():
            slope, = torch.autograd.grad((features**2).sum(), features)
            features.add_(1)
            flags = features.requires_grad, features.is_leaf
            return slope.tolist(), values_of.tolist(), flags, features.label
        same_in_worker(look)
    """)
    error = notebook.fail("in_worker(lambda: features.sum().backward())")
    assert "features.sum().backward()" in error and "autograd graph" in error
