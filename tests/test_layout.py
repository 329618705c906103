import ast
import graphlib
import re

import pytest

from tests.commands import ROOT

PACKAGE = ROOT / "psd_torch"
LAYERS = [
    "runtime",
    "settings",
    "audio frontend sparse heads",
    "datasets metrics",
    "detection",
    "plots",
    "tasks",
    "model",
    "inference",
    "inspection",
    "clustering training",
    "evaluation",
    "cli adapters hear",
    "kernels",  # they import the modules that they replace, and are loaded by name
]
LEVEL_BY_PACKAGE = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for file in PACKAGE.rglob("*.py")
    if file.stem != "__init__"
}


def find_imports(source):
    """Return the names that `source` imports, including imports inside functions."""
    imported_names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported_names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            imported_names |= {
                node.module,
                *(f"{node.module}.{alias.name}" for alias in node.names),
            }
    return imported_names


IMPORTS = {module: find_imports(file.read_text()) for module, file in MODULES.items()}


def test_find_imports_includes_function_level_imports():
    assert "psd_torch.cli.jobs" in find_imports("def f():\n    from psd_torch.cli import jobs")


@pytest.mark.parametrize("package", sorted({module.split(".")[1] for module in MODULES}))
def test_package_imports_only_lower_layers(package):
    names = set().union(*(IMPORTS[module] for module in MODULES if module.split(".")[1] == package))
    dependencies = {name.split(".")[1] for name in names if name.startswith("psd_torch.")} - {
        package
    }
    assert {
        name for name in dependencies if LEVEL_BY_PACKAGE[name] >= LEVEL_BY_PACKAGE[package]
    } == set()
    assert package in ("cli", "settings") or not {"hydra", "omegaconf"} & names
    assert package == "kernels" or not {"numba", "triton"} & names
    assert package != "settings" or "torch" not in names


def test_import_graph_is_acyclic():
    graph = {module: names & MODULES.keys() for module, names in IMPORTS.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_only_tasks_and_heads_check_head_type():
    pattern = re.compile(
        r"classifier\.kind\s*(==|!=|in|not in)\s|isinstance\([\w.()]*(head|classifier|guard)\b"
    )
    files = [file for file in MODULES.values() if file.parent.name not in ("tasks", "heads")]
    assert [file.name for file in files if pattern.search(file.read_text())] == []
