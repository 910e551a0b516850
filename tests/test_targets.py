"""The C++ code away from Python: under sanitizers, on other processors and on altered files."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from forests import assorted_forests
from stages import assorted_networks, case
from treeattn.model import Model

ROOT = Path(__file__).parents[1]
FORESTS, NETWORKS = assorted_forests(), assorted_networks()


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def configure(tool, folder, flags, *settings):
    run(
        *(tool("cmake"), "-S", ROOT / "tests/native", "-B", folder, "-DCMAKE_UNITY_BUILD=ON"),
        *("-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS_DEBUG=", f"-DCMAKE_CXX_FLAGS={flags}"),
        *settings,
    )

    def build(target):
        run(tool("cmake"), "--build", folder, "--target", target, "--parallel", "2")
        return folder / target

    return build


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    for index, parts in enumerate(FORESTS + NETWORKS):
        rows, scores = case(parts, 1000 if index < len(FORESTS) else 100)
        Model(parts).export(folder / f"{index}.bin")
        rows.tofile(folder / f"{index}.rows")
        scores.astype(np.int32).tofile(folder / f"{index}.scores")
    return [folder / str(index) for index in range(len(FORESTS + NETWORKS))]


@pytest.fixture(scope="module")
def sanitized(tool, tmp_path_factory):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    return configure(tool, tmp_path_factory.mktemp("sanitized"), flags)


def test_the_engine_is_clean_under_sanitizers(sanitized, cases):
    assert run(sanitized("replay"), *cases).split() == ["agrees"] * len(cases)


def test_altered_files_are_refused_or_predict_safely(sanitized, cases):
    rounds = os.environ.get("TREEATTN_FUZZ_ROUNDS", "3000")
    report = run(sanitized("fuzz"), rounds, *(f"{each}.bin" for each in cases))
    print(report)
    loaded, _, _, truncated, checksum, malformed, _ = (
        int(line.split()[0]) for line in report.splitlines()
    )
    assert min(loaded, truncated, malformed) > int(rounds) / 20
    assert checksum < int(rounds) / 100


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the 64-byte kernel is for x86-64")
def test_the_avx512_kernel_on_portable_intrinsics(tool, sanitized, cases):
    if not Path("/usr/include/simde").is_dir():
        tool("libsimde-dev")
    environment = os.environ | {"TREEATTN_ISA": "baseline"}
    assert run(sanitized("replay_wide"), *cases, env=environment).split() == ["agrees"] * len(cases)


def test_the_engine_on_aarch64(tool, cases, tmp_path):
    emulator, compiler = tool("qemu-aarch64"), tool("aarch64-linux-gnu-g++")
    system = ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64")
    build = configure(tool, tmp_path, "-static", *system, f"-DCMAKE_CXX_COMPILER={compiler}")
    assert run(emulator, build("replay"), *cases).split() == ["agrees"] * len(cases)


@pytest.mark.parametrize(
    ("unroll", "cpu"), [(False, "cortex-m3"), (True, "cortex-m3"), (False, "cortex-m0plus")]
)
@pytest.mark.parametrize("parts", [*FORESTS[:3], *NETWORKS[:2]])
def test_the_firmware_on_a_cortex_m(tool, parts, unroll, cpu, tmp_path):
    tool("qemu-system-arm"), tool("arm-none-eabi-g++")
    model, (rows, scores) = Model(parts), case(parts, 100)
    model.export(tmp_path / "model.h", unroll=unroll)
    rows.tofile(tmp_path / "rows.bin")
    makefile = ROOT / "examples/cortex_m3/Makefile"
    printed = run(
        tool("make"), "--silent", "--no-print-directory", "-f", makefile, f"CPU={cpu}", cwd=tmp_path
    )
    assert printed.splitlines() == [
        f"{label}: {' '.join(map(str, row))}"
        for label, row in zip(model.predict(rows), scores, strict=True)
    ]


def test_from_a_csv_file_to_firmware(tool, tmp_path):
    tool("qemu-system-arm"), tool("arm-none-eabi-g++")
    makefile = ROOT / "examples/cortex_m3/Makefile"
    settings = ("TABLE=diabetes", "FIT=--max-bytes 256 --effort 0.1", f"PYTHON={sys.executable}")
    printed = run(tool("make"), "-f", makefile, "check", *settings, cwd=tmp_path)
    assert "The firmware and Python agree on all 111 rows" in printed


def test_from_a_recording_to_firmware(tool, tmp_path):
    tool("qemu-system-arm"), tool("arm-none-eabi-g++")
    makefile = ROOT / "examples/cortex_m3/Makefile"
    fit = "FIT=--window 64 --max-bytes 512 --effort 0.2 --projections 0"
    settings = ("TABLE=motion", fit, f"PYTHON={sys.executable}")
    printed = run(tool("make"), "-f", makefile, "check", *settings, cwd=tmp_path)
    assert "The firmware and Python agree on all 92 rows" in printed
