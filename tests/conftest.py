import os
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from treeattn import _engine
from treeattn.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def shared():
    """The folder of vectors and public data beside the checkout, which users do not have."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no shared folder beside the checkout")
    return folder


@pytest.fixture(scope="session")
def tool():
    """Finds an outside program. Its absence skips, or fails with TREEATTN_REQUIRE_TOOLS=1."""

    def find(name):
        path = shutil.which(name)
        if path is None:
            required = os.environ.get("TREEATTN_REQUIRE_TOOLS") == "1"
            (pytest.fail if required else pytest.skip)(f"{name} is not installed")
        return path

    return find


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a command that failed as it should: with one line, and nothing else."""
        assert self.status != 0
        assert self.out == ""
        [line] = self.err.splitlines()
        assert line.startswith("treeattn: error: ")
        assert "TREEATTN_TRACEBACK" not in line
        return line


@pytest.fixture
def cli(capsys):
    """Runs a `treeattn` command line in this process."""
    return lambda line: Finished(main(shlex.split(line)), *capsys.readouterr())


@pytest.fixture(params=["float64", "device", "no_grad", "inference_mode", "autocast"])
def unusual_torch(request):
    """A context with one of the settings that a caller's program may have made."""

    @contextmanager
    def float64():
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)

    return {
        "float64": float64(),
        "device": torch.device("meta"),
        "no_grad": torch.no_grad(),
        "inference_mode": torch.inference_mode(),
        "autocast": torch.autocast("cpu"),
    }[request.param]


@pytest.fixture(scope="session")
def device():
    """Where the operators are tested: the CPU, or the device that TREEATTN_TEST_DEVICE names."""
    return os.environ.get("TREEATTN_TEST_DEVICE", "cpu")


def pytest_collection_modifyitems(items):
    """With TREEATTN_TEST_DEVICE, only the tests that use the device and need no data are run."""
    if "TREEATTN_TEST_DEVICE" in os.environ:
        items[:] = [i for i in items if {"device", "shared"} & {*i.fixturenames} == {"device"}]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """And for those, a skip is a failure."""
    report = yield
    if report.skipped and "TREEATTN_TEST_DEVICE" in os.environ:
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report


@pytest.fixture
def each_isa(monkeypatch, device):
    """Iterating over `each_isa()` forces each instruction set that this CPU has, in turn."""

    def each():
        for name in ("baseline", "avx2", "avx512") if device == "cpu" else ["baseline"]:
            monkeypatch.setenv("TREEATTN_ISA", name)
            try:
                _engine.instruction_set()
            except ValueError:
                monkeypatch.delenv("TREEATTN_ISA")
                return
            yield name

    return each
