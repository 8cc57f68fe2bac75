"""Ways in which a notebook makes a reader. Each has its cells, and words that the advice must hold.

The last cell leaves a `dataset`.
"""

import textwrap


def tiles(*body, read="self.slide.read(index)", arguments="'abcd'"):
    inside = textwrap.indent("\n".join(body), " " * 8)
    return (
        f"class Tiles:\n    def __init__(self, path):\n{inside}\n"
        f"    def __len__(self): return 4\n    def __getitem__(self, index):\n        return {read}\n"
        + f"dataset = Tiles({arguments})"
        * bool(arguments)
    )


FROM_LIST = "self.slides[index % 2].read(index)"
MADE = "self.slide = open_slide(path)"
HANDED = tiles("self.slide = path", arguments="")
OF_GLOBAL = tiles("pass", read="slide.read(index)")

PASTED = {
    "an attribute": (
        [tiles(f"{MADE}  # é")],
        "self.slide = nbsafeloader.per_worker(lambda: open_slide(path))  # é",
    ),
    "with the import there": (["import nbsafeloader", tiles(MADE)], "write:\n        self.slide ="),
    "over several lines": (
        [tiles("self.slide: object = open_slide(", "    path,", ")")],
        "lines 3 to 5",
    ),
    "beside another": ([tiles(f"self.name = 'é'; {MADE}; path = 'wxyz'")], "lambda path=path:"),
    "indented by tabs": ([tiles(MADE).replace("    ", "\t")], "\t\timport nbsafeloader\n\t\tself"),
    "from a path that is put together": (
        [
            "import os, slidekit\nEND = 'x'",
            tiles("self.slide = slidekit.Slide(os.path.join(str(path), f'{END}y'), mode='r')"),
            "END = 'z'",
        ],
        "lambda END=END: slidekit.Slide(os.path.join(",
    ),
    "a global": (
        ["path = 'abcd'\nslide = open_slide(path)\npath = 'wxyz'", OF_GLOBAL],
        "slide = nbsafeloader.per_worker(lambda path=path: open_slide(path))",
    ),
    "beside another class with that attribute": (
        [
            "class Other:\n    def __init__(self): self.slide = []; self.slide.append(1)\n"
            + tiles(MADE)
        ],
        "line 5, write",
    ),
    "inside a Subset": (
        [tiles(MADE), "dataset = torch.utils.data.Subset(dataset, [3, 1])"],
        "dataset.dataset.slide is of type Slide",
    ),
    "asked for its type": (
        [tiles(MADE, read="self.slide.read(index) if isinstance(self.slide, Slide) else -1")],
        "per_worker",
    ),
    "a bare pointer": (
        [tiles("self.handle = point_at(path)", read="ctypes.string_at(self.handle)[index]")],
        "self.handle = nbsafeloader.per_worker(lambda: point_at(path))",
    ),
}


def with_method(method, *body):
    return tiles(*body, arguments="") + f"    {method}\ndataset = Tiles('abcd')"


# No edit is plainly the same for these. The words are those of the advice in its place.
WRITERS = {
    "a writer": [tiles("self.slide = open_slide(path, 'w')")],
    "a mode in a variable": [tiles("mode = 'a'", "self.slide = open_slide(path, mode)")],
    "a writer from a helper": [
        "def made(name): return open_slide(name, 'w')",
        tiles("self.slide = made(path)"),
    ],
    "written to": [tiles(MADE, read="self.slide.write(index)")],
    "a flag for writing": ["FOR_WRITING = 1", tiles("self.slide = open_slide(path, FOR_WRITING)")],
    "given to a function that writes": [tiles(MADE, read="pickle.dump(index, self.slide)")],
}
USED_AFTERWARDS = [
    "self.first = self.slide.read_next()",
    "self.size = self.slide.size()",
    "self.slide.shift(2)",
    "self.slide.options['gain'] = 3",
    "assert self.slide.set_offset(2)",
    "self.other = [self.slide]",
    "self.slide = self.slide.inverted()",
    "skip = lambda slide=self.slide: slide.read_next()",
    "def skip(): self.slide.read_next()",
]
USED_UNSEEN = [
    "self.first = self[0]",
    "self.__getitem__(0)",
    "getattr(self, 'slide').shift(1)",
    "super().__init__()",
]
MADE_OTHERWISE = {
    "in a branch": ["if path:", f"    {MADE}"],
    "in a try": ["try:", f"    {MADE}", "finally: pass"],
    "in a with": ["with memoryview(b''):", f"    {MADE}"],
    "after a default": ["self.slide = None", MADE],
    "under two names": ["slide = self.slide = open_slide(path)", "slide.shift(1)"],
    "beside another": ["self.name, self.slide = path, open_slide(path)"],
    "by a chain of calls": ["self.slide = open_slide(path).inverted()"],
    "from an attribute": ["self.path = path", "self.slide = open_slide(self.path)"],
    "from an item": ["paths = [path]", "self.slide = open_slide(paths[0])"],
    "from a call": ["paths = [path]", "self.slide = open_slide(paths.pop())"],
    "from a list that changes": ["p = [path]", "self.slide = open_slide(str(p))", "p.append(1)"],
    "from unpacked arguments": ["how = {'name': path}", "self.slide = open_slide(**how)"],
    "by a function of a local": ["str = lambda _: path", "self.slide = open_slide(str(1))"],
}
EXPLAINED = {
    **{name: (cells, "seems to write") for name, cells in WRITERS.items()},
    **{line: ([tiles(MADE, line)], f"line 4: {line}") for line in USED_AFTERWARDS},
    **{line: ([tiles(MADE, line)], f"line 3: {MADE}") for line in USED_UNSEEN},
    **{name: ([tiles(*body)], "self.slide.read(index)") for name, body in MADE_OTHERWISE.items()},
    "set up under a local name": (
        [tiles("slide = open_slide(path)", "slide.shift(1)", "self.slide = slide")],
        "line 4: slide.shift(1)",
    ),
    "set up in another method": (
        [with_method("def setup(self): self.slide.shift(2)", MADE)],
        "line 7: def setup(self): self.slide.shift(2)",
    ),
    "read by a property": (
        [with_method("@property\n    def first(self): return self.slide.read_next()", MADE)],
        "line 8: def first",
    ),
    "set up by a subclass": (
        [
            tiles(MADE, arguments=""),
            "class More(Tiles):\n    def __init__(this):\n        super().__init__('abcd')\n"
            "        this.slide.shift(1)\ndataset = More()",
        ],
        "line 4: this.slide.shift(1)",
    ),
    "read by a subclass's property": (
        [
            tiles(MADE, arguments=""),
            "class More(Tiles):\n    @property\n    def first(self): return self.slide.read_next()\n"
            "dataset = More('abcd')",
        ],
        "line 3: def first",
    ),
    "set up from a cell": ([tiles(MADE), "dataset.slide.shift(2)"], "1: dataset.slide.shift(2)"),
    "set up by a function": (
        [tiles(MADE), "def tune(tiles):\n    tiles.slide.shift(2)"],
        "line 2: tiles.slide.shift(2)",
    ),
    "replaced from a cell": ([tiles(MADE), "dataset.slide = open_slide('wxyz')"], "'wxyz'"),
    "handed in": (
        [HANDED, "slide = open_slide('abcd')\ndataset = Tiles(slide)", "slide.shift(7)"],
        "line 1: slide.shift(7)",
    ),
    "items of a list": (
        [tiles("self.slides = [open_slide(path) for _ in 'xy']", read=FROM_LIST)],
        "line 3: self.slides = [",
    ),
    "by a helper": (
        ["def opened(): return open_slide('abcd')", tiles("self.slide = opened()")],
        "line 3: self.slide = opened()",
    ),
    "from a global that can change": (
        ["PARTS = ['abcd']", tiles("self.slide = open_slide(str(PARTS))")],
        "str(PARTS)",
    ),
    "a global that was read from": (
        ["slide = open_slide('abcd')", "first = slide.read_next()", OF_GLOBAL],
        "line 1: first = slide.read_next()",
    ),
    "a global that a class body reads": (
        ["slide = open_slide('abcd')", "class Head:\n    first = slide.read_next()", OF_GLOBAL],
        "line 2: first = slide.read_next()",
    ),
    "used on many lines": ([tiles(MADE, *["self.slide.shift(1)"] * 20)], "and 13 more"),
}
