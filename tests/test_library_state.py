"""Whatever a cell has changed in a library that we have never heard of, a child has."""

import contextlib
from pathlib import Path

import pytest
from conftest import PRELUDE
from edits import EDITS
from kernel import Kernel

INSTALLED = Path(__file__).parent / "support" / "site-packages"
LIBRARY = "import unheard.state as lib\nfrom unheard import machinery, settings"


@pytest.fixture(scope="module")
def module_kernel(tmp_path_factory, pytestconfig):
    folder, method = tmp_path_factory.mktemp("kernel"), pytestconfig.getoption("--method")
    with contextlib.closing(Kernel(folder, method, False, INSTALLED)) as kernel:
        kernel.run(f"{LIBRARY}\nlib.set_private('before the extension')\n%load_ext nbsafeloader")
        kernel.run(PRELUDE + "assert in_worker(lib.get_private) == 'before the extension'")
        yield kernel


@pytest.fixture
def notebook(notebook):
    notebook.run(LIBRARY)
    return notebook


def test_each_change_arrives_between_two_starts_of_one_cell(notebook):
    assert not notebook.run(f"""
        for name, (edit, probe) in {EDITS!r}.items():
            look = eval(f"lambda: ({{probe}})")
            before = repr(look())
            exec(edit)
            assert repr(same_in_worker(look)) != before, name
    """)


def test_all_of_them_reach_a_pool_and_the_workers_of_a_rank(notebook):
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


def test_what_belongs_to_one_process_stays_and_settings_beside_it_go(notebook):
    assert not notebook.run("""
        import ctypes
        assert machinery.run(os.getpid) == os.getpid() and machinery.read() == b"opened"
        machinery._result_cache["open"] = (n for n in ())
        machinery.Interned("key")
        machinery.set_strict(True)
        machinery.seed = 42
        assert in_worker(lambda: (machinery._is_strict, machinery.seed)) == (True, 42)
        assert in_worker(lambda: machinery.run(os.getpid) == os.getpid())
        assert in_worker(lambda: ctypes.string_at(machinery.ADDRESS)) == b"import time"
        if machinery._handle > 2**32:  # a lower address passes for a number, as the manual says
            assert in_worker(machinery.read) == b"opened"
        assert in_worker(lambda: machinery.FOLDER) != machinery.FOLDER
    """)


def test_a_note_of_start_up_comes_with_its_effects_or_not_at_all(notebook):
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


def test_a_child_passes_on_settings_that_it_has_no_use_for(light):
    assert not light.run("""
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


def test_a_change_that_cannot_travel_gets_one_notice(notebook):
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


def test_an_excluded_library_is_left_clean(notebook):
    notebook.run("""
        lib.set_private("set")
        %config NBSafeLoader.exclude = "unheard"
        try:
            assert in_worker(lib.get_private) == 0
        finally:
            %config NBSafeLoader.exclude = None
    """)


@pytest.fixture
def light(new_kernel):
    """A kernel without torch, whose children start quickly."""
    kernel = new_kernel(prelude=False)
    kernel.run("""
        import concurrent.futures, importlib, os, pathlib, sys
        sys.dont_write_bytecode = True
        os.mkdir("site-packages"); sys.path.append(os.path.abspath("site-packages"))
        def install(name, source):
            pathlib.Path(f"site-packages/{name}.py").write_text(source)
            importlib.invalidate_caches()
        def in_child(function):
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                return pool.submit(function).result()
    """)
    return kernel


def test_libraries_that_change_on_disk_or_read_the_environment(light):
    assert not light.run("""
        install("scaler", "import os\\nflavour = os.environ.get('FLAVOUR')\\ndef scale(): return 1")
        import scaler
        look = lambda: (scaler.scale(), scaler.flavour)
        assert in_child(look) == (1, None)
        os.environ["FLAVOUR"] = "too late"
        assert in_child(look) == (1, None)
        install("scaler", "flavour = None\\ndef scale(): return 20")
        importlib.reload(scaler)
        assert in_child(look) == (20, None)
        del sys.modules["scaler"]
        install("scaler", "flavour = 3\\ndef scale(): return 300")
        import scaler
        assert in_child(look) == (300, 3)
    """)
    printed = light.run(
        "install('scaler', 'flavour = 3\\ndef scale(): return 4')\nin_child(look); in_child(look);"
    )
    assert printed.count("scaler has changed on disk") == 1 and "restart" in printed


def test_constants_written_in_c_are_the_notebooks(light):
    assert not light.run("""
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


def test_a_member_of_an_enum_written_in_c_is_the_notebooks(light):
    assert not light.run("""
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


def test_a_library_that_the_path_no_longer_leads_to_is_named(light):
    printed = light.run("""
        install("twice", "")
        import twice
        os.makedirs("other/site-packages"); pathlib.Path("other/site-packages/twice.py").touch()
        sys.path.insert(0, os.path.abspath("other/site-packages"))
        in_child(os.getpid); in_child(os.getpid);
    """)
    assert printed.count("sys.path now leads to another twice") == 1 and "on disk" not in printed


def test_libraries_are_compared_before_the_first_start_unless_more_are_imported(new_kernel):
    kernel = new_kernel()
    assert not kernel.run("""
        import importlib, threading
        from nbsafeloader.processes.parent.supervisor import supervisor
        from nbsafeloader.shipping.state.surveyor import Surveyor
        os.mkdir("site-packages"); sys.path.append(os.path.abspath("site-packages"))
        def install(name, source):
            pathlib.Path(f"site-packages/{name}.py").write_text(source)
            importlib.invalidate_caches()
        install("host", "engine, level = [(n for n in ())], 0")
        install("plugin", "import host\\nhost.engine = [(n for n in ())]")
        import host
        is_over = lambda: not any("ahead" in each.name for each in threading.enumerate())
        def build():
            return DataLoader(Calls(lambda _: (host.level, len(host.engine))), None, num_workers=1)
        passes, first_pass = [], Surveyor._explore
        def spy(surveyor, suspects):
            if not passes:  # in the middle of the work, which must then count for nothing
                passes.append(threading.current_thread().name)
                importlib.import_module("plugin")
            first_pass(surveyor, suspects)
        Surveyor._explore = spy
        loader = build()
        assert eventually(is_over) and passes == ["nbsafeloader-ahead"]
        host.level = 3
        assert list(loader) == [[3, 1]] * 2
        with supervisor().libraries().survey(True) as found:
            assert [each.place[1] for each in found.differences if each.place[0] == "host"] == ["level"]
    """)


def test_a_librarys_logger_is_made_by_its_import_and_has_the_notebooks_level(light):
    light.write(
        "site-packages/chatty.py",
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
    assert not light.run("""
        importlib.invalidate_caches()
        import chatty, logging
        chatty.log.setLevel(17); logging.addLevelName(17, "DETAIL")
        def look():
            log = importlib.import_module("chatty").log
            return type(log).__name__, logging.getLevelName(log.level), log.isEnabledFor(17)
        assert in_child(look) == look() == ("Own", "DETAIL", True)
    """)


def test_a_library_that_registers_with_the_kernel_has_the_notebooks_changes(light):
    light.write(
        "site-packages/gadgets.py",
        """
        import IPython
        if shell := IPython.get_ipython():
            shell.kernel.comm_manager.register_target("gadget", print)
        del shell
        size = 1
        """,
    )
    assert not light.run("""
        import gadgets
        gadgets.size = 2
        assert in_child(lambda: gadgets.size) == 2
    """)


@pytest.mark.parametrize(
    "name, source, why",
    [
        ("dated", "from string import revived", "cannot import name 'revived'"),
        ("dated_in_part.old", "from string import revived", "cannot import name 'revived'"),
        ("on_stub", "import stubbed", "No module named 'stubbed'"),
        (
            "on_kernel",
            "import IPython\nif IPython.get_ipython(): IPython.get_ipython().kernel.session",
            "no attribute 'session'",
        ),
    ],
)
def test_a_child_says_when_it_imports_a_library_that_was_not_compared(light, name, source, why):
    light.write(f"site-packages/{name.replace('.', '/')}.py", f"{source}\nsize = 1")
    assert not light.run(f"""
        import string, types
        string.revived, sys.modules["stubbed"] = 1, types.ModuleType("stubbed")
        importlib.import_module({name!r}).size = 2
        assert in_child(int) == 0
    """)
    printed = light.run(f"""
        def look():
            sys.modules.setdefault("stubbed", types.ModuleType("stubbed"))
            return importlib.import_module({name!r}).size
        in_child(look), in_child(look);
    """)
    assert printed.count(f"any changes that were made to {name} here") == 1 and why in printed


def test_a_module_that_is_made_as_a_library_runs_needs_no_notice(light):
    light.write("site-packages/kept_apart/plugin.py", "size = 1")
    assert not light.run("""
        import importlib.util
        path = os.path.abspath("site-packages/kept_apart/plugin.py")
        def load():
            spec = importlib.util.spec_from_file_location("made.plugin", path)
            spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
            return importlib.import_module("wave") and sys.modules[spec.name].size
        assert load() == in_child(load) == 1
    """)


def test_an_executors_workers_all_start_from_one_moment(light):
    assert not light.run("""
        install("dial", "level = 1")
        import dial, time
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


def test_what_one_import_did_to_another_library_is_not_copied(light):
    assert not light.run("""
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


def test_a_library_that_crashes_a_new_interpreter_is_named(light):
    printed = light.run("""
        install("brittle", f"import os\\nif os.getpid() != {os.getpid()}: os._exit(3)")
        importlib.import_module("brittle")
        import string
        string.digits = "changed"
        assert [in_child(lambda: string.digits) for _ in range(2)] == ["changed"] * 2
    """)
    assert printed.count("imported brittle") == 1


def test_an_interrupt_ends_the_wait_for_a_baseline(light):
    light.run("""
        install("slow", f"import os, time\\nif os.getpid() != {os.getpid()}: open('ready', 'w').close(); time.sleep(3)")
        importlib.import_module("slow").level = 2
    """)
    assert light.execute("in_child(int)", when_ready=light.interrupt).error.startswith(
        "KeyboardInterrupt"
    )
    light.run("assert in_child(lambda: importlib.import_module('slow').level) == 2")


def test_start_hooks_are_replaced_and_their_errors_fail_the_start(light):
    light.run("import multiprocessing, nbsafeloader\nran = []")
    for _ in range(2):
        light.run("for n in range(2): nbsafeloader.on_child_start(lambda n=n: ran.append(n))")
    for version in ("old", "new"):
        light.run(f"@nbsafeloader.on_child_start\ndef set_up(): ran.append({version!r})")
    light.run("assert in_child(lambda: ran) == [0, 1, 'new'] and not ran")
    assert "takes no arguments" in light.fail("nbsafeloader.on_child_start(lambda worker: 0)")
    light.run("@nbsafeloader.on_child_start\ndef set_up(): return 1 / 0")
    error = light.fail("with multiprocessing.Pool(1) as pool: pool.apply(int)")
    assert "on_child_start" in error and "return 1 / 0" in error and "ZeroDivisionError" in error


def test_a_start_hook_that_raises_fails_a_loader(notebook):
    error = notebook.fail("""
        @nbsafeloader.on_child_start
        def set_up(): return 1 / 0
        try:
            in_worker(int)
        finally:
            sys.modules["nbsafeloader.shipping.received"].current().start_hooks = []
    """)
    assert "on_child_start" in error and "return 1 / 0" in error
