"""The test runs beyond the README's. docs/contributing.md says what each needs."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["tests"]
PYTHONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
CONDA = {"venv_backend": "micromamba|mamba|conda"}
# Ray and torch's TCP store listen on every interface, so give them only loopback.
ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
COLAB = "ipython==7.34.0 ipykernel==6.17.1 ipywidgets==7.7.1 traitlets==5.7.1".split()
WITHOUT_LIBRARIES = ["-m", "not (ecosystem or ray)"]
CASES = "tests/test_cases.py::test_case"
OF_PLATFORMS = """
    tests/adapters tests/base/test_system.py tests/loaders/test_faults.py
    tests/loaders/test_pinning.py tests/processes/parent/test_launching.py
""".split()
TORCH_WITH_VISION = ["torch==2.14.1", "torchvision==0.29.1"]
LIBRARIES = """
    absl-py accelerate albumentations astropy boto3 cffi dagster dask flask flask-cors loguru
    moto[s3] wandb
    datasets duckdb faker fastai fugashi gin-config gymnasium jieba lightning matplotlib monai
    netCDF4 numba omegaconf onnx onnxruntime openslide-bin openslide-python pandas pyarrow pydicom
    pysam rasterio rdkit requests rtree safetensors scikit-learn SimpleITK soundfile sqlalchemy
    tifffile timm torchdata transformers unidic-lite webdataset xarray
""".split()


@nox.session(python=PYTHONS, **CONDA)
def tests(session):
    session.conda_install("pytorch-cpu", channel="conda-forge")
    session.install("-e", ".[test]")
    session.run("python", "-m", "pytest", *WITHOUT_LIBRARIES, *session.posargs)


@nox.session(python=PYTHONS[0], **CONDA)
def lowest(session):
    """Every dependency at the floor that pyproject.toml declares."""
    required = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    pins = [re.sub(">=", "==", requirement) for requirement in required]
    torch = next(pin for pin in pins if pin.startswith("torch"))
    session.conda_install(torch.replace("torch==", "pytorch-cpu="), channel="conda-forge")
    session.install(*(pin for pin in pins if pin != torch), "-e", ".[test]")
    session.run("python", "-m", "pytest", *WITHOUT_LIBRARIES, *session.posargs)


@nox.session(python=False)
@nox.parametrize("warm", ["fork", "reuse", "off"])
@nox.parametrize("method", ["spawn", "forkserver"])
def modes(session, method, warm):
    """Every case, each in a kernel of its own, in the current environment."""
    options = [*WITHOUT_LIBRARIES, "--isolated", f"--method={method}", f"--warm={warm}"]
    session.run(sys.executable, "-m", "pytest", CASES, *options, *session.posargs)


@nox.session(python=False)
def macos(session):
    """Every case and the tests of platforms, on Linux, with macOS's paths and limits."""
    options = [*WITHOUT_LIBRARIES, "--macos", *session.posargs]
    session.run(sys.executable, "-m", "pytest", CASES, *OF_PLATFORMS, *options)


@nox.session(python=False)
@nox.parametrize("warm", ["fork", "reuse"])
def cuda(session, warm):
    """Every case, in kernels that have started a simulated CUDA driver."""
    options = [*WITHOUT_LIBRARIES, "--cuda", f"--warm={warm}", *session.posargs]
    session.run(sys.executable, "-m", "pytest", CASES, *options)


@nox.session(python=False)
def generated(session):
    """Thousands of generated programs with fresh seeds, on Linux, in the current environment."""
    session.run(sys.executable, "-m", "tests.support.generated", "--count=2000", *session.posargs)


@nox.session
def colab(session):
    """Installing us changes none of Colab's pins, and the tests pass with them."""
    session.install("torch==2.13.0", *COLAB)
    session.install("-e", ".[test]")
    installed = session.run("python", "-m", "pip", "freeze", silent=True).lower().split()
    assert set(COLAB) <= set(installed), installed
    session.run("python", "-m", "pytest", *WITHOUT_LIBRARIES, *session.posargs)


@nox.session
def ecosystem(session):
    """The tiers that need real libraries, and Ray."""
    session.install(*TORCH_WITH_VISION, *LIBRARIES, "-e", ".[test,ray]")
    run_on_loopback(session, "-m", "ecosystem or ray")


@nox.session
def ecosystem_sample(session):
    """A few of those tests, for .ci/run."""
    libraries = [*TORCH_WITH_VISION, "datasets", "lightning", "pandas"]
    session.install("--no-compile", *libraries, "-e", ".[test]")
    run_on_loopback(session, "-m", "sample")


def run_on_loopback(session, *options):
    command = [os.path.join(session.bin, "python"), "-m", "pytest", "-n2", *options]
    session.run(*ONLY_LOOPBACK, *command, *session.posargs, external=True)


@nox.session
@nox.parametrize("form", ["wheel", "sdist", "git"])
def installs(session, form):
    """Install as a user would, and run the demo outside the checkout."""
    checkout = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        source = f"git+{checkout.as_uri()}"
        if form != "git":
            session.install("build")
            session.run("python", "-m", "build", f"--{form}", "--outdir", folder, silent=True)
            source = next(Path(folder).iterdir()).as_uri()
        session.install("torch==2.13.0")
        session.install(f"nbsafeloader[demo] @ {source}")
        with session.chdir(folder):
            session.run("python", "-m", "nbsafeloader", "demo")
