"""Runs each page's ```python blocks and `treeattn` commands, in order and in an empty folder."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from treeattn.cli import main

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.M | re.S)
COMMAND = re.compile(r"^treeattn (.*)", re.M)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if re.search("^(```python|treeattn )", page.read_text(encoding="utf-8"), re.M)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            above = "\n" * text.count("\n", 0, block.start(2))  # so a traceback names the line
            exec(compile(above + block[2], page, "exec"), names)
            continue
        for line in COMMAND.findall(block[2].replace("\\\n", "")):
            words = shlex.split(line, comments=True)
            status = main(list(takewhile(lambda word: word not in ("|", ">", "&&"), words)))
            errors = capsys.readouterr().err
            assert status == 0, f"treeattn {line}\n{errors}"
    plt.close("all")
