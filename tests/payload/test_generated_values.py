"""Generated values, across a real process boundary."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.slow

slices = st.builds(
    slice,
    st.none() | st.integers(-6, 6),
    st.none() | st.integers(-6, 6),
    st.sampled_from([None, 2, 3, -1, -2]),
)
steps = st.one_of(
    st.tuples(slices, slices).map(lambda index: f"view[{index}]"),
    st.sampled_from(["view.T", "np.asarray(view)", "view[::-1]", "view.view(view.dtype.str)"]),
)


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(["u1", "<i2", ">f4", "c16", "i4,f8"]),
    order=st.sampled_from("CF"),
    offset=st.sampled_from([0, 3, 4096, 70001]),
    mode=st.sampled_from(["r", "r+", "c"]),
    shape=st.tuples(st.integers(1, 40), st.integers(1, 300)),
    chain=st.lists(steps, max_size=3),
)
def collect_memmap_views(sources, dtype, order, offset, mode, shape, chain):
    sources.append(f"""
        import uuid
        path = pathlib.Path(uuid.uuid4().hex)
        content = np.random.default_rng(0).bytes({offset} + 16 * {shape[0] * shape[1]})
        path.write_bytes(content)
        view = np.memmap(path, {dtype!r}, {mode!r}, {offset}, {shape}, {order!r})
        if {mode!r} == "c":
            view[-1, -1] = view[0, 0]
        for step in {chain!r}:
            view = eval(step)
        same_in_worker(lambda: (view.tobytes(), view.shape, view.dtype, view.flags.writeable))
        assert path.read_bytes() == content
        assert {mode!r} == "c" or nbsafeloader.check(view).size < 2000
    """)


def test_memmap_views(notebook):
    collect_memmap_views(sources := [])
    notebook.run("".join(sources))  # in one cell, since a cell's first start is the slow one


GRAPH = """
    class Plain: pass
    class Slotted: __slots__ = ("links",)
    class Stateful:
        def __getstate__(self): return {"kept": self.links}
        def __setstate__(self, state): self.links = state["kept"]
    def closure():
        links = []
        return lambda: links

    def build(kinds, edges):
        nodes = [eval(kind) for kind in kinds]
        for node in nodes:
            if isinstance(node, (Plain, Slotted, Stateful)):
                node.links = []
        for start, end in edges:
            owner, target = nodes[start % len(nodes)], nodes[end % len(nodes)]
            if isinstance(owner, dict):
                owner[len(owner)] = target
            elif not hasattr(owner, "shape"):
                links_of(owner).append(target)
        return nodes[0]

    def links_of(node):
        if isinstance(node, dict): return list(node.values())
        if hasattr(node, "shape"): return []
        return node() if callable(node) else getattr(node, "links", node)

    def outline(root):
        order, numbers = [root], {id(root): 0}
        for node in order:
            for target in links_of(node):
                if id(target) not in numbers:
                    numbers[id(target)] = len(order)
                    order.append(target)
        return [(type(n).__name__, [numbers[id(t)] for t in links_of(n)]) for n in order]
"""
KINDS = [
    "[]",
    "{}",
    "Plain()",
    "Slotted()",
    "Stateful()",
    "closure()",
    "np.ones(2000)",
    "torch.ones(3)",
]


def test_object_graphs_keep_their_aliases_and_cycles(notebook):
    graphs = []

    @settings(max_examples=40)
    @given(
        st.lists(st.sampled_from(KINDS), min_size=1, max_size=8),
        st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), min_size=4, max_size=24),
    )
    def collect(kinds, edges):
        graphs.append((kinds, edges))

    collect()
    notebook.run(GRAPH)
    notebook.run(f"""
        for graph in {graphs}:
            root = build(*graph)
            there, back = in_worker(lambda: (outline(root), root))
            assert there == outline(root) == outline(back), graph
    """)


def test_views_reach_a_worker_as_they_are_in_the_notebook(notebook):
    notebook.run("""
        from viewkit import behaviour, draw_views
        families = [draw_views(seed) for seed in range(200)]
        there = in_worker(lambda: list(map(behaviour, families)))
        for seed, views in enumerate(families):
            assert there[seed] == behaviour(views), seed
    """)


def test_views_reach_the_parent_as_from_a_forked_worker(notebook):
    notebook.run("""
        from viewkit import as_fork_returns, behaviour, draw_views
        loader = DataLoader(Calls(draw_views, 200), None, num_workers=1, collate_fn=unchanged)
        for seed, views in enumerate(loader):
            assert behaviour(views) == behaviour(as_fork_returns(draw_views(seed))), seed
    """)
