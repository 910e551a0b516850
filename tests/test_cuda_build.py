"""What can be known of the real CUDA build without a GPU."""

import re
import subprocess

import pytest
import torch

from emulator import CSRC, KERNELS
from treeattn import ops


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_no_float32_kernel_spills_registers(tool, tmp_path, architecture):
    options = ["-std=c++17", "-cubin", f"-arch=sm_{architecture}", "--resource-usage"]
    source = [f"-I{CSRC}", "-DTREEATTN_REAL=float", KERNELS / "kernels.cu"]
    command = [tool("nvcc"), *options, *source, "-o", tmp_path / "kernels.cubin"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    pattern = r"Function properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    local_bytes = {name: int(a) + int(b) for name, a, b in re.findall(pattern, report)}
    source = "".join(path.read_text() for path in KERNELS.glob("*.cuh"))
    assert len(local_bytes) >= source.count("__global__") > 0
    assert {name: size for name, size in local_bytes.items() if size} == {}


def test_the_library_needs_neither_a_driver_nor_a_torch_with_cuda(tool):
    command = [tool("readelf"), "--wide", "--dynamic", "--dyn-syms", ops.library_path()]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "libtorch_cpu" in listing
    assert not re.findall(r"libcuda\w*|libtorch_cuda|\b_*cuda[A-Z]\w+|\w+_cuda_stream", listing)


@pytest.mark.parametrize(
    ("release", "built", "message"),
    [(None, True, "CPU only"), ("13.0", False, "nvcc"), ("13.0", True, "no GPU or no driver")],
)
def test_asking_for_cuda_says_what_is_missing(monkeypatch, release, built, message):
    monkeypatch.setattr(torch.version, "cuda", release)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(ops, "cuda_built", lambda: built)
    assert ops.require_device("cpu") == torch.device("cpu")
    with pytest.raises(ValueError, match=f"cannot run on cuda:1: .*{message}"):
        ops.require_device("cuda:1")


@pytest.mark.skipif(not ops.cuda_built() or torch.cuda.is_available(), reason="needs no driver")
def test_the_kernels_own_runtime_is_asked_too(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "runtime that treeattn was built with says" in ops.missing_for_cuda()


def test_an_old_nvcc_is_passed_over_unless_cuda_is_demanded(tool, tmp_path):
    (nvcc := tmp_path / "nvcc").write_text(
        "#!/bin/sh\necho 'Cuda compilation tools, release 11.5'\n"
    )
    nvcc.chmod(0o755)
    for demand, status in (([], 0), (["-DTREEATTN_CUDA=ON"], 1)):
        script = ["-P", CSRC.parent / "cmake/cuda.cmake"]
        line = [tool("cmake"), f"-DCMAKE_CUDA_COMPILER={nvcc}", *demand, *script]
        done = subprocess.run(line, capture_output=True, text=True)
        assert (done.returncode, "nvcc 12 or newer" in " ".join(done.stderr.split())) == (
            status,
            True,
        )
