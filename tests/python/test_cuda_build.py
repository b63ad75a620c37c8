"""What the build makes of NVIDIA's libraries, and what an installed copy needs of them."""

import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import tiercel.machine

ROOT = Path(__file__).parents[2]
PROJECT = f"""
cmake_minimum_required(VERSION 3.22)
project(probe NONE)
set(CMAKE_FIND_USE_CMAKE_SYSTEM_PATH OFF)
set(CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH OFF)
set(CUDAToolkit_BIN_DIR ${{CMAKE_SOURCE_DIR}}/toolkit/bin)
set(CUDAToolkit_VERSION_MAJOR 13)
add_library(CUDA::nvrtc INTERFACE IMPORTED)
include({ROOT}/src/tiercel/device/cuda/libraries.cmake)
include({ROOT}/src/tiercel/backend/cuda/kernels/sources.cmake)
foreach(name with_cudnn library_folders TIERCEL_KERNEL_NVCC_FLAGS)
  message(STATUS "${{name}}=${{${{name}}}}")
endforeach()
"""


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def install_cudnn(folder, minor):
    write(folder / "include/cudnn.h")
    write(folder / "include/cudnn_version.h", f"#define CUDNN_MINOR {minor}\n")
    write(folder / "lib/libcudnn.so.9")


def configure(root, *settings):
    """Returns the variables that the project prints, and its warnings."""
    write(root / "CMakeLists.txt", PROJECT)
    write(root / "toolkit/bin/nvcc")
    write(root / "site/include/cudnn_frontend.h")
    write(root / "site/include/cudnn_frontend_version.h", "#define CUDNN_FRONTEND_MINOR_VERSION 18")
    python = f"env;PYTHONPATH={root / 'site'};{Path(sys.executable).resolve()};-S"
    command = [
        "cmake",
        "-GNinja",
        "-S",
        root,
        "-B",
        root / "build",
        f"-DPython_EXECUTABLE={python}",
    ]
    finished = subprocess.run([*command, *settings], capture_output=True, text=True, check=True)
    return dict(re.findall(r"-- (\w+)=(.*)", finished.stdout)), " ".join(finished.stderr.split())


def test_an_old_cudnn_is_left_out_and_does_not_hide_a_later_one(tmp_path):
    install_cudnn(tmp_path / "toolkit", 17)
    found, warnings = configure(tmp_path)
    assert not found["with_cudnn"]
    assert "pip install 'nvidia-cudnn-cu13>=9.18,<10'" in warnings

    install_cudnn(tmp_path / "site/nvidia/cudnn", 18)
    write(tmp_path / "site/nvidia_cudnn_cu13-9.18.0.dist-info/METADATA")
    found, _ = configure(tmp_path)
    assert found["with_cudnn"]
    assert found["library_folders"].split(";")[0] == str(tmp_path / "site/nvidia/cudnn/lib")


def test_an_old_cudnn_is_left_out_even_if_it_is_asked_for(tmp_path):
    install_cudnn(tmp_path / "chosen", 9)
    found, warnings = configure(tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path / 'chosen'}")
    assert not found["with_cudnn"] and "is older than 9.18" in warnings


@pytest.mark.parametrize("strict", [False, True])
def test_a_register_spill_is_an_error_only_with_werror(tmp_path, strict):
    flags = configure(tmp_path, f"-DTIERCEL_WERROR={strict}")[0]["TIERCEL_KERNEL_NVCC_FLAGS"]
    assert "--warn-on-spills" in flags
    assert ("--warning-as-error" in flags) == strict


def test_the_cuda_extra_has_all_that_the_module_links_to_where_it_looks(tmp_path):
    module = ROOT / "build/default/src/tiercel/device/cuda/libtiercel_cuda.so"
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    try:
        wheels = [metadata.distribution(Requirement(line).name) for line in extra["cuda"]]
    except metadata.PackageNotFoundError:
        wheels = []
    if not (module.exists() and wheels):
        pytest.skip("needs the CUDA module, and the wheels that come with PyTorch for CUDA 13")

    folders = configure(tmp_path, "-DSKBUILD=2")[0]["library_folders"].split(";")
    files = [file for wheel in wheels for file in wheel.files]
    within_reach = {file.name for file in files if f"$ORIGIN/../{file.parent}" in folders}
    header = subprocess.check_output(["readelf", "--dynamic", module], text=True)
    needed = set(re.findall(r"\[(lib(?:cu|nv|nccl)\S+)\]", header))
    assert needed and needed <= within_reach


def test_the_doctor_says_what_a_build_without_cudnn_loses():
    facts = tiercel.doctor()
    found = {"gpus": 1, "model": "H100", "libraries": {"cuBLAS": "13.1.0", "NCCL": "2.28.9"}}
    facts["backends"]["cuda"] = {"built": True, "usable": True, **found}
    lines = tiercel.machine.describe(facts).splitlines()
    assert "NCCL      2.28.9" in lines
    assert any(line.startswith("cuDNN     not in this build, so attention is") for line in lines)
