"""What a pack holds, and how Tiercel is built for one.

manifest.json  What the binaries were built from and for. A pack without binaries has none.
bin/           The CUDA module, the Python module and the test programs.
usr/           The libraries that Tiercel links to, their headers, and pkgconf.
spare/         What those link to in turn, for a machine that lacks it.
python/        nanobind, the headers of cuDNN's front end, and any packages that were asked for.
"""

import hashlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ARCHIVE = "pack.tar.xz"
MODULE = "libtiercel_cuda.so"
# Each binary but the Python module, and its folder in a build.
BINARIES = {
    MODULE: "src/tiercel/device/cuda",
    "gpu_tests": "tests/cpp/cuda",
    "backend_tests": "tests/cpp",
}
SOURCES = ("CMakeLists.txt", "bindings", "cmake", "src", "tests/cpp")


def configure_command(build: Path, python: str, *settings: str) -> list[str]:
    parts = ["TIERCEL_CUDA=ON", "TIERCEL_PYTHON=ON", "TIERCEL_TESTS=ON"]
    definitions = [f"-D{setting}" for setting in (*parts, f"Python_EXECUTABLE={python}", *settings)]
    return ["cmake", "-S", str(ROOT), "-B", str(build), "-G", "Ninja", *definitions]


def build_command(build: Path) -> list[str]:
    targets = ["tiercel_cuda", "_engine", "gpu_tests", "backend_tests"]
    return ["cmake", "--build", str(build), "--target", *targets]


def digest_of_sources() -> str:
    """Of all that the binaries are made from."""
    digest = hashlib.sha256()
    for name in SOURCES:
        for file in sorted([ROOT / name, *(ROOT / name).rglob("*")]):
            if file.is_file():
                digest.update(bytes(file.relative_to(ROOT)) + b"\0" + file.read_bytes())
    return digest.hexdigest()
