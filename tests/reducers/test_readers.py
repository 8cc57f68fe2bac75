"""Native readers reopen in workers as they are now, or else become placeholders."""

import pytest

pytestmark = [pytest.mark.ecosystem, pytest.mark.kernel_group("readers")]

RASTER = """
    import rasterio
    from rasterio.transform import from_origin
    def write(name, seed=0):
        with rasterio.open(name, "w", driver="GTiff", width=32, height=32, count=1, dtype="uint8",
                           crs="EPSG:3857", transform=from_origin(0, 32, 1, 1)) as scene:
            scene.write(np.random.default_rng(seed).integers(0, 255, (1, 32, 32), "uint8"))
            scene.build_overviews([2])
    opened, writer = rasterio.open, lambda name: rasterio.open(name, "r+")
    read = lambda reader: (reader.read().tolist(), reader.name)
"""
SLIDE = """
    import openslide, tifffile
    def write(name, seed=0):
        pixels = np.random.default_rng(seed).integers(0, 255, (64, 64, 3), "uint8")
        tifffile.imwrite(name, pixels, tile=(32, 32), photometric="rgb", compression="zlib")
    opened = openslide.OpenSlide
    read = lambda reader: reader.read_region((9, 9), 0, (8, 8)).tobytes()
"""
PARQUET = """
    import pyarrow as pa, pyarrow.parquet as pq
    def write(name, seed=0):
        pq.write_table(pa.table({"n": [seed, 1], "word": ["a", "b"]}), name)
    opened = pq.ParquetFile
    read = lambda reader: (reader.read().to_pydict(), str(reader.read().schema))
"""
NETCDF = """
    import netCDF4
    def write(name, seed=0, format="NETCDF4"):
        with netCDF4.Dataset(name, "w", format=format) as file:
            for group in [file, *([file.createGroup("inner")] if format == "NETCDF4" else [])]:
                group.createDimension("day", 3)
                for title in ("rain", "snow"):
                    variable = group.createVariable(title, "i2", ("day",), fill_value=-1)
                    variable.scale_factor = 0.5
                    variable[:2] = [seed, 1]
    opened, writer = netCDF4.Dataset, lambda name: netCDF4.Dataset(name, "a")
    read = lambda reader: repr((reader["rain"][:], reader["snow"][:2], reader.filepath()))
"""
ALIGNMENTS = """
    import pysam
    writer = lambda name, mode="wb", **more: pysam.AlignmentFile(name, mode, reference_names=["chr1"], reference_lengths=[40], **more)
    def write(name, seed=0, *args, **more):
        with writer(name, *args, **more) as out:
            for n in range(4):
                line = f"r{n + seed}\\t0\\tchr1\\t{n + 1}\\t{n * 20}\\t4M\\t*\\t0\\t0\\tACGT\\t*"
                out.write(pysam.AlignedSegment.fromstring(line, out.header))
    opened = pysam.AlignmentFile
    read = lambda reader: (next(reader).to_string(), reader.filename)
"""
SOUND = """
    import soundfile
    def write(name, seed=0):
        soundfile.write(name, np.random.default_rng(seed).random(64) - 0.5, 8000, format="WAV")
    opened, writer = soundfile.SoundFile, lambda name: soundfile.SoundFile(name, "r+")
    read = lambda reader: (reader.read(4).tolist(), reader.name)
"""
ONNX = """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx, onnxruntime as ort
    ort.disable_telemetry_events()
    def write(name, seed=0):
        onnx.save(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
            scale (float[N] x) => (float[N] y) <float[1] w = {%d}> { y = Mul(x, w) }''' % (seed + 2)), name)
    opened = ort.InferenceSession
    read = lambda reader: reader.run(None, {"x": np.ones(2, "float32")})[0].tolist()
"""
READERS = {
    "rasterio": RASTER,
    "openslide": SLIDE,
    "parquet": PARQUET,
    "netcdf": NETCDF,
    "pysam": ALIGNMENTS,
    "soundfile": SOUND,
    "onnx": ONNX,
}
SAME = "same_in_worker(lambda: read(reader))"


def refusal(notebook, cell):
    notebook.run(cell)
    error = notebook.fail(SAME)
    assert error.startswith("NotShippableError: reader is of type"), error
    return error


@pytest.mark.parametrize("library", READERS)
def test_a_reader_keeps_its_file_its_place_and_what_was_added(notebook, library):
    notebook.run(READERS[library])
    assert not notebook.run(f"""
        os.mkdir("other"); write("data"); write("other/data", seed=5)
        reader = opened(pathlib.Path("data"))
        if type(reader).__dictoffset__:
            reader.label = 3
            assert in_worker(lambda: reader.label) == 3
        before = pathlib.Path("data").read_bytes()
        {SAME}; {SAME}
        assert (report := nbsafeloader.check(reader)).ok, report
        assert pathlib.Path("data").read_bytes() == before
        if {library != "openslide"}:  # which goes by the name again for each read
            os.chdir("other")
            {SAME}
    """)


@pytest.mark.parametrize("library", READERS)
def test_a_replaced_file_is_loaded_in_the_notebook(notebook, library):
    notebook.run(READERS[library])
    replaced = "write('data'); reader = opened('data'); write('new', 5); os.replace('new', 'data')"
    words = "has changed" if library == "openslide" else "replaced"  # it keeps no file open
    assert words in refusal(notebook, replaced)
    assert "num_workers=0" in notebook.run(
        "allow_fallback(); in_worker(lambda: bool(reader.__doc__));"
    )


@pytest.mark.parametrize("library", ["rasterio", "netcdf", "pysam", "soundfile"])
def test_a_writer_is_refused_and_unharmed(notebook, library):
    notebook.run(READERS[library])
    error = refusal(
        notebook, "write('data'); reader = writer('data'); size = os.path.getsize('data')"
    )
    assert "open for writing" in error and "per_worker" not in error
    notebook.run("assert os.path.getsize('data') == size; reader.close()")


@pytest.mark.parametrize("library", sorted(READERS.keys() - {"onnx"}))
def test_a_closed_reader_stays_closed(notebook, library):
    notebook.run(READERS[library])
    assert "closed" in refusal(notebook, "write('data'); reader = opened('data'); reader.close()")


@pytest.mark.parametrize("library", READERS)
def test_a_reader_that_was_opened_before_the_extension(notebook, library):
    notebook.run(READERS[library])
    early = (
        "%unload_ext nbsafeloader\nwrite('data'); reader = opened('data')\n%load_ext nbsafeloader"
    )
    if library in ("parquet", "onnx"):
        assert "Open it again" in refusal(notebook, early)
    else:
        notebook.run(f"{early}\n{SAME}")


@pytest.mark.parametrize("library", ["parquet", "onnx", "netcdf"])
def test_a_reader_goes_on_to_a_ranks_workers_and_to_a_pool(notebook, library):
    notebook.run(READERS[library])
    notebook.run(f"""
        write("data"); reader = opened("data")
        torch.multiprocessing.spawn(lambda rank: {SAME})
        with mp.Pool(1) as pool:
            assert pool.apply(lambda: read(reader)) == read(reader)
    """)


@pytest.mark.parametrize("library", READERS)
def test_reused_workers_stay_warm(new_kernel, library):
    kernel = new_kernel(NBSAFELOADER_WARM="reuse")
    kernel.run(READERS[library])
    kernel.run("""
        write("data"); reader = opened("data")
        pids = [in_worker(lambda: read(reader) and os.getpid()) for _ in range(4)]
        assert pids[-1] == pids[-2], pids
    """)


def test_rasterio_options_environment_and_parts(notebook):
    notebook.run(RASTER)
    notebook.run(NETCDF.replace("write(", "write_netcdf(").split("opened,")[0])
    notebook.run(f"""
        import rasterio.shutil
        write("data"); write_netcdf("weather.nc"); rasterio.shutil.copy("data", "mosaic.vrt", driver="VRT")
        for reader in (opened("data", overview_level=0), opened("mosaic.vrt")):
            {SAME}
        reader = opened("data")
        def option():
            return rasterio.env.get_gdal_config("GDAL_RASTERIO_RESAMPLING"), reader.read(out_shape=(5, 5)).tolist()
        with rasterio.Env(GDAL_RASTERIO_RESAMPLING="AVERAGE"):
            assert same_in_worker(option)[0] == "AVERAGE"
        assert same_in_worker(option)[0] is None
        for method in ("AVERAGE", "MODE"):
            with rasterio.Env(), rasterio.Env(GDAL_RASTERIO_RESAMPLING=method):
                same_in_worker(lambda: opened("data").read(out_shape=(5, 5)).tolist())
    """)
    hidden = "with rasterio.Env(GDAL_GEOREF_SOURCES='NONE'):\n    reader = opened('data')"
    assert "gives a different reader" in refusal(notebook, hidden)
    in_memory = "memory = rasterio.MemoryFile(open('data', 'rb').read()); reader = memory.open()"
    assert "does not read from a file" in refusal(notebook, in_memory)


def test_a_reused_worker_drops_the_options_of_an_env_that_has_ended(new_kernel):
    kernel = new_kernel(NBSAFELOADER_WARM="reuse")
    kernel.run(RASTER)
    kernel.run("""
        write("data")
        def resampled():
            return opened("data").read(out_shape=(5, 5)).tolist()
        plain = same_in_worker(resampled)
        with rasterio.Env(GDAL_RASTERIO_RESAMPLING="AVERAGE"):
            assert same_in_worker(resampled) != plain
            pid = pid_after(resampled)
        assert in_worker(lambda: (resampled(), os.getpid())) == (plain, pid)
    """)


def test_parquet_arguments_and_sources(notebook):
    notebook.run(PARQUET)
    notebook.run(f"""
        import io
        write("data"); columns = ["word"]
        reader = opened("data", read_dictionary=columns, memory_map=True); columns.clear()
        assert "dictionary" in {SAME}[1]
        for reader in (opened(open("data", "rb")), opened(io.BytesIO(open("data", "rb").read()))):
            {SAME}
    """)
    assert "replaced" in refusal(notebook, "reader = opened('data'); write('data', 77777)")


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC"])
def test_netcdf_switches_of_each_variable(notebook, form):
    notebook.run(NETCDF)
    notebook.run(f"""
        write("data", format={form!r}); reader = opened("data")
        reader["rain"].set_auto_maskandscale(False); reader["snow"].set_always_mask(False)
        assert "masked" not in {SAME}
        reader.close()
    """)
    assert "open for writing" in refusal(notebook, "reader = writer('data')")


def test_netcdf_members_belong_to_one_file(notebook):
    notebook.run(NETCDF)
    notebook.run("""
        write("data"); file = opened("data", keepweakref=True)
        group = file["inner"]; rain, day = group["rain"], group.dimensions["day"]
        rain.set_auto_scale(False); rain.set_var_chunk_cache(12345)
        def look():
            return repr(rain[:]), len(day), rain.get_var_chunk_cache(), rain is file["inner/rain"] is group["rain"]
        assert same_in_worker(look)[-1]
        file.close()
    """)
    assert "replaced" in refusal(
        notebook, "reader = opened('data', memory=open('data', 'rb').read())"
    )


def test_xarrays_cache_of_open_files_is_not_sent(notebook):
    notebook.run(NETCDF)
    assert not notebook.run("""
        import xarray
        write("data.nc"); weather = xarray.open_dataset("data.nc", cache=False)
        assert in_worker(lambda: len(xarray.backends.file_manager.FILE_CACHE)) == 0
        assert same_in_worker(lambda: weather.rain.values[:2].tolist()) == [0, 1]
    """)


def test_pysams_other_readers(notebook):
    notebook.run(ALIGNMENTS)
    notebook.run(f"""
        pathlib.Path("genome.fa").write_text(">chr1\\n" + "ACGT" * 10 + "\\n")
        genome = pysam.FastaFile("genome.fa")
        same_in_worker(lambda: genome.fetch("chr1", 3, 9))

        write("data.bam"); pysam.index("data.bam", "elsewhere.bai")
        reader = opened("data.bam", index_filename="elsewhere.bai", threads=2)
        assert same_in_worker(lambda: reader.count("chr1", 0, 2)) == 2
        write("data.sam", 0, "w"); reader = opened("data.sam"); {SAME}; {SAME}
        write("data.cram", 0, "wc", reference_filename="genome.fa")
        reader = opened("data.cram", reference_filename="genome.fa"); {SAME}

        rows = ["##fileformat=VCFv4.2", "##contig=<ID=chr1>", '##FORMAT=<ID=GT,Number=1,Type=String,Description="">',
                "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b", "chr1 1 . A C . . . GT 0/1 1/1", "chr1 5 . A G . . . GT 0/0 0/1"]
        pathlib.Path("calls.vcf").write_text("\\n".join(rows).replace(" ", "\\t") + "\\n")
        name = pysam.tabix_index("calls.vcf", preset="vcf")
        calls = pysam.VariantFile(name); calls.subset_samples(["b"]); next(calls)
        assert same_in_worker(lambda: [str(next(calls)), *map(str, calls.fetch("chr1", 0, 2))])[1].endswith("GT\\t1/1\\n")
        table = pysam.TabixFile(name, parser=pysam.asVCF(), encoding="utf-8")
        assert same_in_worker(lambda: [row.alt for row in table.fetch("chr1")]) == ["C", "G"]
    """)
    assert "gives a different reader" in notebook.fail(SAME)  # CRAM, once it has been read from


def test_pysam_with_a_filter(new_kernel):
    kernel = new_kernel()
    kernel.run(ALIGNMENTS)
    filtered = "write('data'); reader = opened('data', format_options=[b'filter=mapq>30'])"
    assert "format options" in refusal(kernel, filtered)


def test_sound_with_no_header(notebook):
    notebook.run(SOUND)
    notebook.run(f"""
        np.arange(64, dtype=">i2").tofile("data.raw")
        reader = opened("data.raw", samplerate=8000, channels=2, subtype="PCM_16", endian="BIG")
        reader.seek(3)
        {SAME}
    """)


def test_onnx_options(notebook):
    notebook.run(ONNX)
    notebook.run(f"""
        write("data"); options = ort.SessionOptions()
        options.intra_op_num_threads, options.optimized_model_filepath = 1, "optimized"
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_free_dimension_override_by_name("N", 2)
        reader = opened("data", options); reader.set_providers(["CPUExecutionProvider"])
        os.remove("optimized"); options.intra_op_num_threads = 2
        def settings():
            held = reader.get_session_options()
            entry = held.get_session_config_entry("session.intra_op.allow_spinning")
            return read(reader), held.intra_op_num_threads, int(held.graph_optimization_level), entry, reader.get_inputs()[0].shape
        same_in_worker(settings)
        assert not os.path.exists("optimized")
        reader = opened(pathlib.Path("data").read_bytes()); {SAME}
    """)
    assert "replaced" in refusal(notebook, "reader = opened('data'); write('data', 5)")
    replaced_weights = """
        options, weights = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([9]))
        options.add_initializer("w", weights); reader = opened("data", options)
    """
    assert "add_initializer" in refusal(notebook, replaced_weights)


def test_cffi_rejects_a_placeholder_and_the_dataset_swallows_it(notebook):
    assert "handle is of type" in notebook.run("""
        import cffi
        allow_fallback()
        ffi = cffi.FFI(); ffi.cdef("size_t strlen(const char *);")
        handle = ffi.new("char[]", b"tile")
        def length(index):
            own = cffi.FFI(); own.cdef("size_t strlen(const char *);")
            try: return own.dlopen(None).strlen(handle)
            except TypeError: return -1
        assert values(Calls(length)) == [4, 4]
    """)


TRAINING = """
    allow_fallback()
    class Rows(torch.utils.data.Dataset):
        def __init__(self): self.extra = (n for n in range(100, 999))
        def __len__(self): return 12
        def __getitem__(self, index): return {"x": torch.tensor([float(next(self.extra) if index == 9 else index)])}
"""


def test_the_fallback_inside_lightning(notebook):
    notebook.run(TRAINING)
    printed = notebook.run("""
        import lightning as L
        class Model(L.LightningModule):
            def __init__(self): super().__init__(); self.layer, self.seen = torch.nn.Linear(1, 1), []
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0)
            def training_step(self, batch):
                self.seen.append(batch["x"].tolist())
                return self.layer(batch["x"]).sum()
        def fit(workers):
            L.seed_everything(0, workers=True)
            loader, model = DataLoader(Rows(), 2, True, num_workers=workers), Model()
            L.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, accelerator="cpu").fit(model, loader)
            assert loader.worker_init_fn
            return model.seen
        assert fit(2) == fit(0)
    """)
    assert printed.count("is loading as with num_workers=0") == 1


def test_the_fallback_inside_the_trainer(notebook):
    notebook.run(TRAINING)
    printed = notebook.run("""
        import transformers
        class Model(torch.nn.Module):
            def __init__(self): super().__init__(); self.layer, self.seen = torch.nn.Linear(1, 1), []
            def forward(self, x):
                self.seen.append(x.tolist())
                return {"loss": self.layer(x).sum()}
        def fit(workers):
            model = Model()
            arguments = transformers.TrainingArguments(
                "out", use_cpu=True, num_train_epochs=3, per_device_train_batch_size=2, save_strategy="no",
                dataloader_num_workers=workers, report_to="none")
            transformers.Trainer(model, arguments, train_dataset=Rows()).train()
            return model.seen
        assert fit(2) == fit(0)
    """)
    assert printed.count("is loading as with num_workers=0") == 1
