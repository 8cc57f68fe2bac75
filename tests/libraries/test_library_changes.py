"""Whatever a cell has changed in a library that we have never heard of, a child has."""

import pytest
from edits import EDITS

LIBRARY = "import unheard.state as lib\nfrom unheard import machinery, settings"


@pytest.fixture
def notebook(notebook):
    notebook.run(LIBRARY)
    return notebook


@pytest.mark.no_torch
def test_a_change_from_before_the_extension_arrives(new_kernel):
    kernel = new_kernel(extension=False)
    kernel.run(f"{LIBRARY}\nlib.set_private('before the extension')\n%load_ext nbsafeloader")
    kernel.run("assert in_child(lib.get_private) == 'before the extension'")


@pytest.mark.slow
def test_each_change_arrives_between_two_starts_of_one_cell(notebook):
    assert not notebook.run(f"""
        for name, (edit, probe) in {EDITS!r}.items():
            look = eval(f"lambda: ({{probe}})")
            before = repr(look())
            exec(edit)
            assert repr(same_in_worker(look)) != before, name
    """)


@pytest.mark.slow
def test_every_change_reaches_a_pool_and_the_workers_of_a_rank(notebook):
    assert not notebook.run(f"""
        for edit, _ in {EDITS!r}.values():
            exec(edit)
        del lib, machinery, settings
        def look():
            import unheard.state as lib
            from unheard import settings
            return repr([{", ".join(f"({probe})" for _, probe in EDITS.values())}])
        def rank(_):
            assert "unheard" not in sys.modules
            pathlib.Path("seen").write_text(in_worker(look))
        # A warm rank might have the library.
        %config NBSafeLoader.warm = "off"
        torch.multiprocessing.start_processes(rank, start_method=mp.get_start_method())
        %config NBSafeLoader.warm = None
        with mp.Pool(1) as pool:
            assert pool.apply(look) == pathlib.Path("seen").read_text() == look()
    """)


def test_a_patch_is_added_moved_and_removed_in_one_cell(notebook):
    notebook.run("""
        look = lambda: (lib.get_private.__name__, lib.first_gain.__name__)
        def patch(): pass
        originals = lib.get_private, lib.first_gain
        for lib.get_private, lib.first_gain in [(patch, originals[1]), (originals[0], patch), originals]:
            same_in_worker(look)
    """)


def test_a_registered_object_is_the_very_one_that_the_dataset_has(notebook):
    notebook.run("""
        class Hook: pass
        hook = lib.hooks["mine"] = Hook()
        lib.kind_of.register(Hook, lambda _: "hook")
        assert in_worker(lambda: (lib.hooks["mine"] is hook, lib.kind_of(hook))) == (True, "hook")
        del lib.hooks["mine"]
    """)


@pytest.mark.parametrize("holder", ["lib.private", "settings.nested"])
def test_the_comparison_keeps_nothing_of_the_users_alive(notebook, holder):
    notebook.run(f"""
        import weakref
        class Hook: pass
        original = {holder}
        for make in (Hook, lambda: np.zeros(3)):
            {holder} = {{**original, "mine": make()}}
            alive = weakref.ref({holder}["mine"])
            assert [in_worker(lambda: "mine" in {holder}) for _ in range(2)] == [True, True]
            {holder} = original
            assert alive() is None
            assert not in_worker(lambda: "mine" in {holder})
    """)


def test_what_belongs_to_one_process_is_not_sent_but_settings_beside_it_are(notebook):
    assert not notebook.run("""
        import ctypes
        assert machinery.run(os.getpid) == os.getpid() and machinery.read() == b"opened"
        machinery._result_cache["open"] = (n for n in ())
        machinery.Interned("key")
        machinery.set_strict(True)
        machinery.seed = 42
        assert in_worker(lambda: (machinery._is_strict, machinery.seed)) == (True, 42)
        assert in_worker(lambda: machinery.run(os.getpid) == os.getpid())
        if machinery._handle > 2**32:  # a lower address passes for a number, as the manual says
            assert in_worker(lambda: ctypes.string_at(machinery.ADDRESS)) == b"import time"
            assert in_worker(machinery.read) == b"opened"
        assert same_in_worker(lambda: (machinery.FOLDER, machinery.BEGAN))
    """)


def test_an_initialisation_flag_comes_with_its_effects_or_not_at_all(notebook):
    notebook.run("""
        look = lambda: (machinery.known_formats(), machinery.dialect(), machinery.defaults(), machinery.is_fast())
        machinery.defaults()["gain"] = 2
        machinery.go_fast()
        assert look() == in_worker(look) == (["strip"], ";", {"gain": 2}, True)
    """)


def test_an_assigned_property_that_is_kept_in_c_arrives(notebook):
    assert not notebook.run("""
        look = lambda: machinery.options.delimiter
        for machinery.options.delimiter in "|,":
            same_in_worker(look)
    """)


@pytest.mark.no_torch
def test_a_child_passes_on_settings_that_it_has_no_use_for(new_kernel):
    assert not new_kernel().run("""
        install("tuned", "import csv\\nclass Tuner: limit = property(lambda _: csv.list_dialects()[-1], lambda _, name: csv.register_dialect(name))\\ntuner = Tuner()")
        install("chatty", "")
        import chatty, decimal, logging, tuned
        logging.getLogger("chatty").setLevel(7)
        tuned.tuner.limit, decimal.getcontext().prec = "tight", 5
        del chatty, decimal
        def look():
            limit, _ = importlib.import_module("tuned").tuner.limit, importlib.import_module("chatty")
            return limit, importlib.import_module("decimal").getcontext().prec, logging.getLogger("chatty").level
        def child():
            assert "decimal" not in sys.modules
            return in_child(look)
        assert in_child(child) == ("tight", 5, 7)
    """)


def test_a_change_that_cannot_be_sent_gets_one_notice(notebook):
    printed = notebook.run("""
        machinery.backend = (n for n in ())
        assert [in_worker(lambda: machinery.backend) for _ in range(2)] == ["plain"] * 2
        machinery.backend = "plain"
    """)
    assert printed.count("nbsafeloader:") == 1
    assert "unheard.machinery.backend" in printed and "on_child_start" in printed


def test_a_change_that_cannot_load_gets_one_notice(notebook):
    printed = notebook.run("""
        class Fragile:
            def __reduce__(self): return int, ("no number",)
        machinery.backend = Fragile()
        assert values(Calls(lambda _: machinery.backend)) == ["plain"] * 2
        machinery.backend = "plain"
    """)
    assert printed.count("nbsafeloader:") == 1 and "unheard.machinery.backend" in printed


@pytest.mark.no_torch
def test_an_excluded_library_is_left_clean(notebook):
    notebook.run("""
        lib.set_private("set")
        %config NBSafeLoader.exclude = "unheard"
        try:
            assert in_child(lib.get_private) == 0
        finally:
            %config NBSafeLoader.exclude = None
    """)


@pytest.mark.slow
def test_constants_written_in_c_are_the_notebooks(notebook):
    assert not notebook.run("""
        install("caster", '''if True:
            import os, re, torch
            def choose(bits):
                global dtype, split, label
                dtype, split, label = getattr(torch, f"float{bits}"), re.compile(bits).split, bits.format
            choose(os.environ.get("BITS", "32"))
        ''')
        import caster
        look = lambda: (caster.dtype, caster.split("a16b32c"), caster.label())
        os.environ["BITS"] = "16"
        assert in_child(look) == look()
        caster.choose("64")
        assert in_child(look) == look()
    """)


def test_a_member_of_an_enum_written_in_c_is_the_notebooks(notebook):
    assert not notebook.run("""
        install("chooser", '''if True:
            import torch
            from torch._C._autograd import DeviceType
            layout, device = torch.strided, DeviceType.CPU
            def choose():
                global layout, device
                layout, device = torch.sparse_coo, DeviceType.Meta
        ''')
        import chooser
        chooser.choose()
        assert in_child(lambda: (str(chooser.layout), chooser.device.name)) == ("torch.sparse_coo", "Meta")
    """)


@pytest.mark.no_torch
def test_a_librarys_logger_is_made_by_its_import_and_has_the_notebooks_level(notebook):
    notebook.install(
        "chatty",
        """
        import logging
        class Own(logging.Logger):
            def reset(self): self.setLevel("ERROR"); self.isEnabledFor(17)
        logging.setLoggerClass(Own)
        log = logging.getLogger("chatty")
        logging.setLoggerClass(logging.Logger)
        log.reset()
        """,
    )
    assert not notebook.run("""
        import chatty, logging
        chatty.log.setLevel(17); logging.addLevelName(17, "DETAIL")
        def look():
            log = importlib.import_module("chatty").log
            return type(log).__name__, logging.getLevelName(log.level), log.isEnabledFor(17)
        assert in_child(look) == look() == ("Own", "DETAIL", True)
    """)


@pytest.mark.no_torch
def test_an_executors_workers_all_start_from_one_moment(notebook):
    assert not notebook.run("""
        install("dial", "level = 1")
        import concurrent.futures, dial
        def look(wait):
            pathlib.Path(f"busy-{os.getpid()}").touch()
            while wait and len([*pathlib.Path().glob("busy-*")]) < 2:
                time.sleep(0.01)
            return dial.level
        with concurrent.futures.ProcessPoolExecutor(2) as pool:
            dial.level = 2
            first = pool.submit(look, True)
            dial.level = 3
            assert [pool.submit(look, False).result(), first.result()] == [2, 2]
    """)


@pytest.mark.no_torch
def test_what_one_import_did_to_another_library_is_not_copied(notebook):
    assert not notebook.run("""
        install("host", "entries, level = [], 0")
        install("guest", "import host\\nhost.entries.append('guest')\\nhost.level = 1")
        import host
        importlib.import_module("guest")
        host.entries.insert(0, "mine"); host.level = 2
        def look():
            before = list(host.entries)
            importlib.import_module("guest")
            return before, host.entries, host.level
        assert in_child(look) == (["mine"], ["mine", "guest"], 2)
    """)
