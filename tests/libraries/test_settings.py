"""What a cell has done to the process and to its libraries holds in children."""

import pytest


def test_a_patch_that_wraps_the_original(notebook):
    notebook.run("""
        import colorsys, functools, math, textwrap
        original, built_in = colorsys.rgb_to_yiq, math.gamma
        colorsys.rgb_to_yiq = functools.wraps(original)(lambda *rgb: original(*rgb)[0] + 100)
        math.gamma = lambda x: -built_in(x)
        textwrap.TextWrapper.shout = lambda self, text: self.fill(text).upper()
        try:
            found = same_in_worker(
                lambda: (colorsys.rgb_to_yiq(0, 0, 0), math.gamma(4), textwrap.TextWrapper().shout("a"))
            )
        finally:
            colorsys.rgb_to_yiq, math.gamma = original, built_in
            del textwrap.TextWrapper.shout
        assert found == (100, -6, "A")
        assert in_worker(lambda: (colorsys.rgb_to_yiq(0, 0, 0), math.gamma(4))) == ((0, 0, 0), 6)
    """)


def test_assignments_that_hold_no_notebook_code(notebook):
    notebook.run("""
        import functools, json
        np.float, json.loads = float, functools.partial(json.loads, parse_int=str)
        try:
            assert in_worker(lambda: (np.float("2"), json.loads("1"))) == (2, "1")
        finally:
            del np.float
            json.loads = json.loads.func
    """)


def test_a_registration_between_two_epochs_of_one_cell(notebook):
    notebook.run("""
        from torch.utils.data._utils.collate import default_collate_fn_map
        class Tag: pass
        assert len(batches([1, 2])) == 1
        default_collate_fn_map[Tag] = lambda rows, **_: f"{len(rows)} tags"
        try:
            assert batches([Tag(), Tag()]) == ["2 tags"]
        finally:
            del default_collate_fn_map[Tag]
    """)


def test_a_library_descriptor_around_notebook_code(notebook):
    notebook.run("""
        import fractions, functools
        half = functools.cached_property(lambda self: self / 2)
        setattr(fractions.Fraction, "half", half)
        try:
            assert in_worker(lambda: fractions.Fraction.half.func(3)) == 1.5
        finally:
            del fractions.Fraction.half
    """)


def test_a_setting_made_by_a_helper_file(notebook):
    notebook.write("setup_pil.py", "import PIL.Image\nPIL.Image.MAX_IMAGE_PIXELS = 77")
    notebook.run("""
        import setup_pil
        def limit():
            from PIL import Image
            return Image.MAX_IMAGE_PIXELS
        assert in_worker(limit) == 77
    """)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting, probe",
    [
        ("torch.no_grad()", "torch.is_grad_enabled()"),
        ("torch.autocast('cpu')", "(torch.ones(1, 1) @ torch.ones(1, 1)).dtype"),
        ("torch.backends.mkldnn.flags(enabled=False)", "torch.backends.mkldnn.enabled"),
        ("sdpa_kernel(SDPBackend.MATH)", "torch.backends.cuda.flash_sdp_enabled()"),
        ("np.errstate(divide='raise')", "np.geterr()"),
        ("buffer_size(16384)", "np.getbufsize()"),
        ("scipy.special.errstate(singular='raise')", "scipy.special.geterr()"),
        ("sparse_checks()", "sparse_checks.is_enabled()"),
        ("np.printoptions(precision=2)", "str(np.array([1 / 3]))"),
        ("sklearn.config_context(assume_finite=True)", "sklearn.get_config()['assume_finite']"),
        ("decimal.localcontext(decimal.Context(prec=3))", "decimal.Decimal(1) / 3"),
    ],
)
def test_native_settings_hold_and_then_pass(notebook, setting, probe):
    notebook.run(f"""
        import contextlib, decimal, scipy.special, sklearn
        from torch.sparse import check_sparse_tensor_invariants as sparse_checks
        @contextlib.contextmanager
        def buffer_size(size):
            before = np.setbufsize(size)
            yield
            np.setbufsize(before)
        from torch.nn.attention import SDPBackend, sdpa_kernel
        with {setting}:
            inside = same_in_worker(lambda: {probe})
        assert same_in_worker(lambda: {probe}) != inside
    """)


def test_an_active_torch_mode_is_named_once(notebook):
    printed = notebook.run("""
        class Tracing(torch.overrides.BaseTorchFunctionMode): pass
        with torch.device("cpu"), Tracing():
            assert [in_worker(int), in_worker(int)] == [0, 0]
    """)
    _, notice = printed.split("nbsafeloader: ")
    assert "Tracing" in notice and "enter it" in notice


def test_warning_filters_and_log_files(notebook):
    notebook.run("""
        import logging, warnings
        logger = logging.getLogger("training")
        logger.setLevel("INFO"); logger.addHandler(logging.FileHandler("log", "w"))
        logger.info("notebook")
        in_worker(lambda: logger.info("worker"))
        logger.handlers.pop().close()
        assert pathlib.Path("log").read_text().split() == ["notebook", "worker"]
    """)
    error = notebook.fail("""
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "odd")
            in_worker(lambda: warnings.warn("odd"))
    """)
    assert error.startswith("UserWarning")


def test_a_rank_continues_the_notebooks_random_streams(notebook):
    notebook.run("""
        def draw(rank):
            torch.save((torch.rand(1).item(), float(np.random.rand())), "draws")
        torch.manual_seed(1); np.random.seed(1)
        torch.multiprocessing.spawn(draw)
        assert torch.load("draws") == (torch.rand(1).item(), np.random.rand())
    """)


def test_persistent_workers_warn_once_of_stale_code(notebook):
    notebook.run("""
        def scale(n): return n
        loader = DataLoader(Calls(lambda n: scale(n)), num_workers=1, persistent_workers=True)
    """)
    assert not notebook.run("list(loader); list(loader);")
    printed = notebook.run("def scale(n): return -n\nlist(loader); list(loader);")
    assert printed.count("old code of scale") == 1


def test_the_default_device_keeps_its_name_and_starts_no_gpu(notebook):
    notebook.run("""
        def check(_rank):
            (mode,) = torch.overrides._get_current_function_mode_stack()
            assert str(mode.device) == "cuda" and not torch.cuda.is_initialized()
        with torch.device("cuda"):
            torch.multiprocessing.spawn(check)
        assert not torch.cuda.is_initialized()
    """)
