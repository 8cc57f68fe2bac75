"""Libraries whose own pickling loses state."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = [pytest.mark.ecosystem, pytest.mark.kernel_group("library objects")]


def test_native_classes_and_exceptions_are_the_librarys_own(notebook):
    notebook.run("""
        from safetensors import SafetensorError as Broken, safe_open as opener
        pathlib.Path("bad").write_bytes(b"bad")
        def read():
            try:
                opener("bad", framework="pt")
            except Broken:
                return opener, Broken
        assert same_in_worker(read) == (opener, Broken)
    """)


MOLECULES = """
    from rdkit import Chem
    from rdkit.Chem import AllChem
    from rdkit.Chem.PropertyMol import PropertyMol

    class Ligand(Chem.RWMol):
        def __init__(self, molecule, target):
            super().__init__(molecule)
            self.target = target

    class Choosy(Chem.Mol):
        def __getstate__(self): return "own"
        def __setstate__(self, state): self.note = "noted"

    base = Chem.AddHs(Chem.MolFromSmiles("C[C@H](N)O"))
    AllChem.EmbedMolecule(base, randomSeed=1)
    AllChem.ComputeGasteigerCharges(base)
    base.SetProp("_Name", "amine"), base.SetDoubleProp("label", 0.1)
    base.GetAtomWithIdx(0).SetIntProp("site", 2), base.GetBondWithIdx(0).SetBoolProp("cut", True)
    base.GetConformer().SetDoubleProp("energy", 1.5)
    molecules = [base, Chem.RWMol(base), PropertyMol(base), Ligand(base, "kinase"), Choosy(base)]
    for molecule in molecules:
        molecule.note = "noted"

    def describe(molecule):
        parts = [molecule, *molecule.GetAtoms(), *molecule.GetBonds(), molecule.GetConformer()]
        found = [{k: v for k, v in part.GetPropsAsDict(True, True).items() if k != "__computedProps"} for part in parts]
        return type(molecule), molecule.note, getattr(molecule, "target", None), found, molecule.GetConformer().GetPositions().tolist()
    wanted = list(map(describe, molecules))
"""


def test_molecules_in_datasets_batches_and_pools(notebook):
    notebook.run(MOLECULES)
    notebook.run("""
        assert in_worker(lambda: list(map(describe, molecules))) == wanted
        assert list(map(describe, values(molecules))) == wanted
        with mp.Pool(1) as pool:
            assert list(map(describe, pool.map(lambda molecule: molecule, molecules))) == wanted
        assert Chem.GetDefaultPickleProperties() == Chem.PropertyPickleOptions.NoProps
    """)


def test_reactions_and_bundles(notebook):
    notebook.run(MOLECULES)
    notebook.run("""
        reaction, bundle = AllChem.ReactionFromSmarts("[C:1][OH]>>[C:1]Cl"), Chem.MolBundle()
        reaction.SetProp("step", "one"), bundle.AddMol(base)
        run = lambda: Chem.MolToSmiles(reaction.RunReactants((Chem.MolFromSmiles("CO"),))[0][0])
        same_in_worker(lambda: (reaction.GetProp("step"), run(), bundle[0].GetDoubleProp("label")))
    """)


INDEXES = {
    "plain": "Index()",
    "deep": "Index(properties=Property(leaf_capacity=8, index_capacity=8, near_minimum_overlap_factor=4))",
    "three dimensions, not interleaved": "Index(properties=Property(dimension=3), interleaved=False)",
    "on disk": "Index('tiles')",
    "subclass": "AsText()",
    "own hooks": "Hooked('tiles')",
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_an_rtree_gives_the_same_hits_in_the_same_order(notebook, index):
    notebook.run(f"""
        import collections, random
        from rtree.index import Index, Property
        Tile = collections.namedtuple("Tile", "name")
        class AsText(Index):
            __slots__ = ("prefix",)
            def __init__(self):
                super().__init__()
                self.prefix = "tile "
            def dumps(self, tile): return tile.name.encode()
            def loads(self, data): return self.prefix + data.decode()
        class Hooked(Index):
            def __getstate__(self): return {{**super().__getstate__(), "stream": None}}

        index, draw = {index}, random.Random(1).random
        def box(side):
            lows = [draw() for _ in range(index.properties.dimension)]
            both = lows + [low + side for low in lows]
            return both if index.interleaved else Index.deinterleave(both)
        for n in range(900):
            index.insert(n % 800, box(0.02), Tile(str(n)) if n % 3 else None)
        windows, extra = [box(0.2) for _ in range(20)], [box(0.1) for _ in range(200)]
        if index.properties.filename:
            index.close()
            index = {index}
        files = lambda: [path.read_bytes() for path in sorted(pathlib.Path().glob("tiles.*"))]
        before = files()
        def hits():
            found = [[(hit.id, hit.bbox, hit.object) for hit in index.intersection(window, objects=True)] for window in windows]
            return found, len(index), index.bounds, index.valid(), [sorted(index.nearest(window, 3)) for window in windows]
        def edit():
            for n, bounds in enumerate(extra):
                index.insert(1000 + n, bounds)
            index.delete(1000, extra[0])
            return [sorted(index.intersection(window)) for window in windows]
        assert same_in_worker(hits)[1] == 900 == len(in_worker(lambda: index))
        edited = in_worker(edit)
        assert files() == before and edited == edit()
    """)


def test_rtree_containers_limits_and_refusals(notebook):
    notebook.run("""
        from rtree.index import Index, RtreeContainer
        tiles, container, empty, limited, closed = [["a"], ["b"]], RtreeContainer(), Index(), Index(), Index()
        for n, tile in enumerate(tiles):
            container.insert(tile, (n, 0, n + 1, 1)), limited.insert(n, (n, 0, n + 1, 1))
        limited.result_offset = 1
        closed.close()
        def use():
            container.delete(tiles[0], (0, 0, 1, 1))
            return tiles[1] in container, list(container.intersection((0, 0, 9, 9))), len(empty), list(limited.intersection((0, 0, 9, 9)))
        assert same_in_worker(use)[:3] == (True, [["b"]], 0)
    """)
    assert "it is closed" in notebook.fail("in_worker(lambda: len(closed))")


def test_an_rtree_is_copied_only_in_a_tested_release(notebook):
    notebook.run("""
        import rtree
        from unittest import mock
        index = rtree.index.Index()
        index.insert(1, (0, 0, 1, 1))
        assert nbsafeloader.check(index).ok
        with mock.patch.multiple(rtree.index, major_version=9, minor_version=0):
            (problem,) = nbsafeloader.check(index).problems
        assert "libspatialindex 9.0" in problem.reason
    """)


MODELS = """
    import enum
    from unittest import mock
    import sqlalchemy as sa
    from sqlalchemy import event, orm, select, text
    from sqlalchemy.ext.associationproxy import association_proxy
    from sqlalchemy.ext.hybrid import hybrid_property
    from sqlalchemy.orm import Mapped, Session, mapped_column, relationship

    def wholly_in_worker(function):
        with mock.patch.dict("os.environ", NBSAFELOADER_STRICT="1"):  # so no part is a placeholder
            return same_in_worker(function)

    class Base(orm.DeclarativeBase): pass
    Mood = enum.Enum("Mood", "GOOD BAD")

    class Upper(sa.TypeDecorator):
        impl, cache_ok = sa.String, True
        def process_result_value(self, value, dialect): return value.upper()

    links = sa.Table("links", Base.metadata, sa.Column("review", sa.ForeignKey("reviews.id")), sa.Column("tag", sa.ForeignKey("tags.id")))

    class Author(Base):
        __tablename__ = "authors"
        id: Mapped[int] = mapped_column(primary_key=True)
        name: Mapped[str] = mapped_column(Upper)
        reviews: Mapped[list["Review"]] = relationship(backref="author", order_by="Review.id.desc()")

    class Tag(Base):
        __tablename__ = "tags"
        id: Mapped[int] = mapped_column(primary_key=True)

    class Review(Base):
        __tablename__ = "reviews"
        __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "plain"}
        id: Mapped[int] = mapped_column(primary_key=True)
        kind: Mapped[str]
        mood: Mapped[Mood] = mapped_column(default=Mood.GOOD)
        extra = mapped_column(sa.JSON, default=lambda: {"a": 1})
        author_id = mapped_column(sa.ForeignKey("authors.id"))
        tags: Mapped[set[Tag]] = relationship(secondary=links)
        tag_ids = association_proxy("tags", "id")
        @hybrid_property
        def double(self): return self.id * 2

    class Long(Review):
        __tablename__ = "longs"
        __mapper_args__ = {"polymorphic_identity": "long"}
        id: Mapped[int] = mapped_column(sa.ForeignKey("reviews.id"), primary_key=True)
        pages: Mapped[int]

    @event.listens_for(Review, "load", propagate=True)
    def mark(review, context): review.was_loaded = True

    def fill(engine):
        Base.metadata.create_all(engine)
        with Session(engine) as session:
            tags = [Tag(id=n) for n in range(2)]
            session.add(Author(name="ann", reviews=[Review(id=1, tags=set(tags)), Long(id=2, pages=9, mood=Mood.BAD)]))
            session.commit()
        return engine

    def describe(review):
        own = type(review), review.id, review.mood, review.extra, getattr(review, "pages", 0), review.was_loaded
        return own, review.author.name, [other.id for other in review.author.reviews], sorted(review.tag_ids)

    def read(session):
        with session:
            other = orm.aliased(Review)
            query = select(Review).join(Review.author).where(Review.double > 0, Review.author_id.is_not(sa.null()))
            eager = query.options(orm.selectinload(Review.tags), orm.joinedload(Review.author)).order_by(Review.id)
            pairs = session.query(Review.id, other.id).join(other, other.id > Review.id).all()
            return list(map(describe, session.scalars(eager))), list(map(tuple, pairs))
"""
ENGINES = {
    "file": "'sqlite:///reviews.db'",
    "memory": "'sqlite://'",
    "static pool": "'sqlite://', poolclass=sa.StaticPool",
    "queue in memory": "'sqlite://', poolclass=sa.QueuePool",
    "no pool": "'sqlite:///reviews.db', poolclass=sa.NullPool",
}


@pytest.mark.parametrize("arguments", ENGINES.values(), ids=ENGINES)
def test_models_read_the_same_rows(notebook, arguments):
    notebook.run(MODELS)
    notebook.run(f"""
        engine = fill(sa.create_engine({arguments}))
        for _ in range(2):  # the second time, the notebook's caches are full
            assert len(wholly_in_worker(lambda: read(Session(engine)))[0]) == 2
    """)


def test_models_that_the_notebook_has_never_used(notebook):
    notebook.run(MODELS)
    notebook.run("wholly_in_worker(lambda: read(Session(fill(sa.create_engine('sqlite://')))))")


def test_engine_options_and_listeners(notebook):
    notebook.run(MODELS)
    notebook.run("""
        engine = sa.create_engine("sqlite:///reviews.db", json_deserializer=lambda text: "decoded", isolation_level="AUTOCOMMIT", connect_args={"timeout": 7})
        event.listen(engine, "connect", lambda connection, _: connection.create_function("answer", 0, lambda: 42))
        derived = fill(engine).execution_options(shard=3)
        @event.listens_for(derived, "before_cursor_execute", retval=True)
        def rewrite(connection, cursor, statement, parameters, context, many):
            return statement.replace("SHARD", str(connection.get_execution_options()["shard"])), parameters
        @event.listens_for(sa.Engine, "connect")
        def strict(connection, _): connection.execute("pragma case_sensitive_like = 1")
        sessions = orm.scoped_session(orm.sessionmaker(engine))
        @event.listens_for(sessions, "do_orm_execute")
        def only_good(state): state.statement = state.statement.options(orm.with_loader_criteria(Review, Review.mood == Mood.GOOD))
        engine.dispose()
        def use():
            with derived.connect() as connection:
                row = connection.execute(text("select answer(), SHARD, 'a' like 'A', 'a' regexp 'a', * from pragma_busy_timeout")).one()
                return tuple(row), connection.connection.isolation_level, [review.extra for review in sessions.query(Review)]
        try:
            assert wholly_in_worker(use) == ((42, 3, 0, 1, 7000), None, ["decoded"])
        finally:
            event.remove(sa.Engine, "connect", strict)
        assert same_in_worker(lambda: sa.create_engine("sqlite://").connect().scalar(text("select 'a' like 'A'")))
    """)


@pytest.mark.parametrize("url", ["sqlite:///reviews.db", "sqlite://"])
def test_rows_statements_sessions_and_connections_that_a_dataset_holds(notebook, url):
    notebook.run(MODELS)
    notebook.run(f"""
        engine = fill(sa.create_engine({url!r}))
        session, connection = Session(engine), engine.connect()
        query = select(Review).where(Review.author.has(Author.id == 1), Review.kind != None).order_by(Review.id)
        rows, reflected = session.scalars(query).all(), sa.Table("tags", sa.MetaData(), autoload_with=connection)
        def use():
            assert session.scalars(query.limit(5)).all() == rows and Session(engine).get(Review, 1) is not rows[0]
            return list(map(describe, rows)), connection.scalars(select(reflected.c.id)).all()
        wholly_in_worker(use)
        assert [(type(row), row.id) for row in values(rows)] == [(Review, 1), (Long, 2)]
    """)


def test_models_in_the_tasks_of_a_pool_and_the_workers_of_a_child(notebook):
    notebook.run(MODELS)
    notebook.run("""
        from concurrent.futures import ProcessPoolExecutor
        engine = fill(sa.create_engine("sqlite://"))
        def first(): return read(Session(engine))
        def second(): return Session(engine).scalars(select(Tag.id).join(links).order_by(links.c.tag)).all()
        def third(): return in_worker(first)
        with ProcessPoolExecutor(1) as pool:
            assert [pool.submit(task).result() for task in (first, second, third)] == [first(), second(), first()]
    """)


def test_other_ways_to_map_a_class(notebook):
    notebook.write(
        "shop.py",
        """
        import sqlalchemy as sa
        from sqlalchemy import orm
        from sqlalchemy.ext.mutable import MutableDict
        Older = orm.declarative_base()
        class Item(Older):
            __tablename__ = "items"
            id = sa.Column(sa.Integer, primary_key=True)
            notes = sa.Column(MutableDict.as_mutable(sa.JSON))
            next_id = orm.column_property(id + 1)
    """,
    )
    notebook.run(MODELS)
    notebook.run("""
        import dataclasses
        from sqlalchemy.ext.automap import automap_base
        sys.path.insert(0, os.getcwd())
        from shop import Item
        del sys.path[0]

        @dataclasses.dataclass
        class Point:
            x: int
            y: int
        class Shelf(orm.MappedAsDataclass, Base):
            __tablename__ = "shelves"
            id: Mapped[int] = mapped_column(primary_key=True)
            corner: Mapped[Point] = orm.composite(mapped_column("x"), mapped_column("y"))
        class Plain: pass

        engine = fill(sa.create_engine("sqlite://"))
        Item.metadata.create_all(engine)
        orm.registry().map_imperatively(Plain, sa.Table("tags", sa.MetaData(), autoload_with=engine))
        (found := automap_base()).prepare(autoload_with=engine)
        def use():
            with Session(engine) as session:
                session.add_all([Item(id=1, notes={}), Shelf(1, Point(2, 3))])
                session.commit()
                (item := session.get(Item, 1)).notes["seen"] = True
                session.commit()
                item, author = session.get(Item, 1), session.get(found.classes.authors, 1)
                return dict(item.notes), item.next_id, session.get(Shelf, 1).corner, session.get(Plain, 1).id, len(author.reviews_collection)
        assert wholly_in_worker(use) == ({"seen": True}, 2, Point(2, 3), 1, 2)
    """)


def test_a_long_chain_of_models(notebook):
    notebook.run(MODELS)
    notebook.run("""
        models = [Author]
        for n in range(60):
            key = mapped_column(sa.ForeignKey(models[-1].id), primary_key=True)
            models.append(type(f"Link{n}", (Base,), {"__tablename__": f"link{n}", "id": key, "before": relationship(models[-1], backref="after")}))
        fill(sa.create_engine("sqlite://"))
        same_in_worker(lambda: str(select(models[30]).join(models[30].after)))
    """)


REFUSED = {
    "it is in a transaction": "session = Session(fill(sa.create_engine('sqlite:///a.db'))); session.add(Tag(id=7)); session.flush()",
    "several connections share": "session = Session(fill(sa.create_engine('sqlite:///file:a?mode=memory&cache=shared&uri=true')))",
    "StaticPool": "session = Session(fill(sa.create_engine('sqlite://', poolclass=sa.QueuePool))); session.get(Tag, 0)",
    "No such file": "session = Session(fill(sa.create_engine('sqlite:///a.db'))); os.remove('a.db')",
}


@pytest.mark.parametrize(("words", "cell"), REFUSED.items(), ids=REFUSED)
def test_a_database_that_a_worker_cannot_see_is_refused(notebook, words, cell):
    notebook.run(MODELS)
    notebook.run(cell)
    error = notebook.fail("in_worker(lambda: session.query(Tag).count())")
    assert error.startswith("NotShippableError") and words in error, error


def test_a_script_that_imports_its_models_again(tmp_path):
    main = """
    if __name__ == "__main__":
        import multiprocessing, nbsafeloader
        from casekit import same_in_worker
        multiprocessing.set_start_method("spawn")
        nbsafeloader.install()
        engine = fill(sa.create_engine("sqlite://"))
        session = Session(engine)
        rows = session.scalars(select(Review)).all()
        print(len(same_in_worker(lambda: (list(map(describe, rows)), read(Session(engine))))[0]))
    """
    path = f"import sys; sys.path[:] = {sys.path!r}"
    (script := tmp_path / "train.py").write_text(path + textwrap.dedent(MODELS + main))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert done.stdout == "2\n", done.stderr
