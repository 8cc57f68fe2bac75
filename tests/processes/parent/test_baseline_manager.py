"""The baseline keeps up with what happens to libraries, and a notice says when it cannot."""

import sysconfig
from pathlib import Path

import pytest
from kernel import UNDER_WINE


@pytest.mark.slow
@pytest.mark.no_torch
def test_libraries_that_change_on_disk_or_read_the_environment(new_kernel):
    kernel = new_kernel()
    assert not kernel.run("""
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
    printed = kernel.run(
        "install('scaler', 'flavour = 3\\ndef scale(): return 4')\nin_child(look); in_child(look);"
    )
    assert (
        printed.count("changed on disk") == 1 and "  scaler\n" in printed and "restart" in printed
    )


@pytest.mark.no_torch
def test_an_upgrade_before_the_first_start_that_keeps_the_files_old_times(new_kernel):
    """As when an installer links it from its cache."""
    printed = new_kernel().run("""
        install("dated", "def scale(): return 1")
        import dated
        install("dated", "def scale(): return 20")
        os.utime(dated.__file__, (10**9, 10**9))
        in_child(dated.scale);
    """)
    assert "changed on disk" in printed and "  dated\n" in printed


@pytest.mark.no_torch
def test_a_library_that_the_path_no_longer_leads_to_is_named(new_kernel):
    kernel = new_kernel()
    printed = kernel.run("""
        install("twice", "")
        import twice
        os.makedirs("other/site-packages"); pathlib.Path("other/site-packages/twice.py").touch()
        sys.path.insert(0, os.path.abspath("other/site-packages"))
        in_child(os.getpid); in_child(os.getpid);
    """)
    assert (
        printed.count("sys.path now leads") == 1
        and "  twice\n" in printed
        and "on disk" not in printed
    )


@pytest.mark.no_torch
def test_no_library_is_named_if_one_has_put_its_own_copies_on_the_path(new_kernel):
    """As Ray does with psutil."""
    assert not new_kernel().run("""
        install("bundled", "")
        install("bundler.__init__", "import sys; sys.path.insert(0, __path__[0] + '/copies')")
        install("bundler.copies.bundled", "")
        import bundled, bundler
        in_child(os.getpid);
    """)


@pytest.mark.slow
def test_libraries_are_compared_before_the_first_start_unless_more_are_imported(new_kernel):
    kernel = new_kernel()
    assert not kernel.run("""
        import importlib, threading
        from nbsafeloader.processes.parent import baseline_manager
        from nbsafeloader.processes.parent.supervisor import supervisor
        from nbsafeloader.libraries.differ import LibraryDiffer
        install("host", "engine, level = [(n for n in ())], 0")
        install("plugin", "import host\\nhost.engine = [(n for n in ())]")
        import host
        is_over = lambda: not any(each.is_alive() for each in aheads)
        aheads, start = [], baseline_manager.HiddenThread
        baseline_manager.HiddenThread = lambda target: aheads.append(start(target)) or aheads[-1]
        def build():
            return DataLoader(Calls(lambda _: (host.level, len(host.engine))), None, num_workers=1)
        passes, first_pass = [], LibraryDiffer._explore
        def spy(differ, suspects):
            if not passes:  # in the middle of the work, which must then count for nothing
                passes.append(threading.current_thread() is threading.main_thread())
                importlib.import_module("plugin")
            first_pass(differ, suspects)
        LibraryDiffer._explore = spy
        loader = build()
        assert eventually(is_over) and passes == [False]
        host.level = 3
        assert list(loader) == [[3, 1]] * 2
        with supervisor().baseline_manager().diff(True) as found:
            assert [each.location[1] for each in found.entries if each.location[0] == "host"] == ["level"]
    """)


@pytest.mark.no_torch
def test_a_library_that_registers_with_the_kernel_has_the_notebooks_changes(new_kernel):
    kernel = new_kernel()
    kernel.install(
        "gadgets",
        """
        import IPython
        if shell := IPython.get_ipython():
            shell.kernel.comm_manager.register_target("gadget", print)
        del shell
        size = 1
        """,
    )
    assert not kernel.run("""
        import gadgets
        gadgets.size = 2
        assert in_child(lambda: gadgets.size) == 2
    """)


@pytest.mark.slow
@pytest.mark.no_torch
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
def test_a_child_says_when_it_imports_a_library_that_was_not_compared(
    new_kernel, name, source, why
):
    kernel = new_kernel()
    kernel.install(name, f"{source}\nsize = 1")
    assert not kernel.run(f"""
        import string, types
        string.revived, sys.modules["stubbed"] = 1, types.ModuleType("stubbed")
        importlib.import_module({name!r}).size = 2
        assert in_child(int) == 0
    """)
    printed = kernel.run(f"""
        def look():
            sys.modules.setdefault("stubbed", types.ModuleType("stubbed"))
            return importlib.import_module({name!r}).size
        in_child(look), in_child(look);
    """)
    assert printed.count(f"use {name} with its default settings") == 1 and why in printed


@pytest.mark.no_torch
def test_a_module_that_is_made_as_a_library_runs_needs_no_notice(new_kernel):
    kernel = new_kernel()
    kernel.write("site-packages/kept_apart/plugin.py", "size = 1")
    assert not kernel.run("""
        import importlib.util
        path = os.path.abspath("site-packages/kept_apart/plugin.py")
        def load():
            spec = importlib.util.spec_from_file_location("made.plugin", path)
            spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
            return importlib.import_module("wave") and sys.modules[spec.name].size
        assert load() == in_child(load) == 1
    """)


@pytest.mark.no_torch
def test_a_library_that_crashes_a_new_interpreter_is_named(new_kernel):
    kernel = new_kernel()
    printed = kernel.run("""
        install("brittle", f"import os\\nif os.getpid() != {os.getpid()}: os._exit(3)")
        importlib.import_module("brittle")
        import string
        string.digits = "changed"
        assert [in_child(lambda: string.digits) for _ in range(2)] == ["changed"] * 2
    """)
    assert printed.count("importing brittle") == 1


@pytest.mark.slow
@pytest.mark.no_torch
def test_an_interrupt_ends_the_wait_for_a_baseline(new_kernel):
    kernel = new_kernel()
    kernel.run("""
        install("slow", f"import os, time\\nif os.getpid() != {os.getpid()}: open('ready', 'w').close(); time.sleep(3)")
        importlib.import_module("slow").level = 2
    """)
    assert kernel.execute("in_child(int)", when_ready=kernel.interrupt).error.startswith(
        "KeyboardInterrupt"
    )
    kernel.run("assert in_child(lambda: importlib.import_module('slow').level) == 2")


@pytest.mark.no_torch
@pytest.mark.parametrize("before", ["old", None])
def test_a_file_that_an_import_read_or_missed_changes_later(new_kernel, before):
    kernel = new_kernel()
    kernel.install(
        "tuned", "import os\nlevel = open('rc').read() if os.path.exists('rc') else None"
    )
    assert not kernel.run(f"""
        if {before!r}: pathlib.Path("rc").write_text({before!r})
        import tuned
        same_in_child(lambda: tuned.level)
        pathlib.Path("rc").write_text("newer")
        def write(): pathlib.Path("seen").write_text(repr(tuned.level))
        child = mp.Process(target=write)
        child.start(); child.join()
        assert pathlib.Path("seen").read_text() == repr(tuned.level)
    """)


@pytest.mark.no_torch
def test_a_kernel_that_jupyter_started_from_another_environment(new_kernel, tmp_path):
    site = sysconfig.get_path("purelib", vars={"base": (other := str(tmp_path / "other"))})
    Path(site).mkdir(parents=True)
    Path(site, "scaled.py").write_text("size = 0")
    kernel = new_kernel(VIRTUAL_ENV=other)
    kernel.install("scaled", "size = 1")
    assert not kernel.run("import scaled\nscaled.size = 2\n_ = same_in_child(lambda: scaled.size)")


@pytest.mark.slow
@pytest.mark.skipif(UNDER_WINE, reason="a table of torch.fx has ids, which pass for numbers there")
def test_an_optimizer_in_the_notebook_costs_workers_no_import_of_the_compiler(new_kernel):
    assert not new_kernel(NBSAFELOADER_CACHE="off").run("""
        has_sympy = lambda _: "ypmys"[::-1] in __import__("sys").modules
        loader = DataLoader(Calls(has_sympy, 1), None, num_workers=1)  # which asks for a baseline
        torch.optim.Adam(torch.nn.Linear(1, 1).parameters()).step()
        assert has_sympy(0) and list(loader) == [False]
    """)


@pytest.mark.no_torch
def test_a_package_is_imported_whole_only_with_a_module_that_has_changed(new_kernel):
    kernel = new_kernel()
    kernel.install("suite.__init__", "")
    kernel.install("suite.codecs", "names = []\nmode = 'plain'")
    kernel.install("suite.zipped", "from suite import codecs\ncodecs.names.append('zip')")
    assert not kernel.run("""
        import importlib, suite.zipped as _
        load = lambda name: importlib.import_module("etius"[::-1] + name)
        setattr(load(".codecs"), "mode", "zip")
        assert in_child(lambda: hasattr(load(""), "zipped")) is False
        look = lambda: (load("") and load(".codecs").mode, load(".codecs").names)
        assert same_in_child(look) == ("zip", ["zip"])
    """)


@pytest.mark.slow
def test_the_first_spawnable_cell_keeps_the_baseline_and_the_warm_workers(new_kernel):
    kernel = new_kernel()
    kernel.run("""
        from nbsafeloader.processes.parent.supervisor import supervisor
        in_worker(int)
        before = supervisor().baseline_manager().generation
    """)
    kernel.run("%%spawnable\ndef one(): return 1")
    kernel.run(
        "assert in_worker(one) == 1 and supervisor().baseline_manager().generation == before"
    )


@pytest.mark.no_torch
def test_a_child_passes_on_a_change_in_a_module_that_it_has_not_imported(new_kernel):
    kernel = new_kernel()
    kernel.install("suite.__init__", "")
    kernel.install("suite.codecs", "mode = 'plain'")
    kernel.run("""
        import importlib
        load = lambda name: importlib.import_module("etius"[::-1] + name)
        setattr(load(".codecs"), "mode", "zip")
        assert in_child(lambda: load("") and in_child(lambda: load(".codecs").mode)) == "zip"
    """)
