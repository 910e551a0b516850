"""What is shipped. `make test` installs a wheel first, so there these look at that wheel."""

import ast
import graphlib
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import treeattn

ROOT = Path(__file__).parents[1]
PACKAGE = Path(treeattn.__file__).parent


def files(folder, *patterns):
    return {str(path.relative_to(folder)) for p in patterns for path in folder.glob(p)}


def test_type_checkers_see_each_lazy_name():
    tree = ast.parse((PACKAGE / "__init__.py").read_text())
    [block] = [node for node in tree.body if isinstance(node, ast.If)]
    imports, imported = [node for node in block.body if isinstance(node, ast.ImportFrom)], {}
    exec(compile(ast.Module(imports, []), "__init__.py", "exec"), {}, imported)
    assert imported == {name: getattr(treeattn, name) for name in treeattn.__all__}


def test_the_package_has_its_modules_and_headers_and_no_library_of_torch():
    assert files(PACKAGE, "**/*.py", "py.typed") == {
        "py.typed",
        *files(ROOT / "python/treeattn", "**/*.py"),
    }
    assert (Path(treeattn.get_include()) / "treeattn/model.h").is_file()
    assert files(PACKAGE, "**/lib*") == {Path(treeattn.ops.library_path()).name}


def test_the_source_distribution_has_every_source_and_nothing_built(tmp_path):
    pytest.importorskip("scikit_build_core")
    script = f"import scikit_build_core.build as b; b.build_sdist({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
    with tarfile.open(tmp_path / f"treeattn-{treeattn.__version__}.tar.gz") as archive:
        names = {name.split("/", 1)[1] for name in archive.getnames()}
    sources = files(ROOT, "CMakeLists.txt", "cmake/*", "csrc/**/*.[ch]*", "python/**/*.py")
    assert sources - names == set()
    assert [n for n in names if n.endswith((".so", ".o")) or n.startswith((".venv", "build"))] == []


# Each may import only what stands before it. CONTRIBUTING.md shows the same order.
LAYERS = (
    "text metrics table logic reference codes ops functional model io nn hardening refine train"
)
LAYERS = [*LAYERS.split(), "tabular", "sensing", "conversion", "boolean", "cli", "__main__"]


def imports(path):
    """The package's modules that a file imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("treeattn"):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                is_module = (PACKAGE.parent / name.replace(".", "/")).with_suffix(".py").is_file()
                yield name if is_module else node.module


def test_imports_run_one_way():
    graph = {}
    for path in set(PACKAGE.glob("**/*.py")) - {PACKAGE / "__init__.py"}:
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        graph[name] = set(imports(path)) - {"treeattn"}
        later = [m for m in graph[name] if LAYERS.index(m.split(".")[1]) > LAYERS.index(parts[1])]
        assert later == [], name
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
