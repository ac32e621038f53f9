"""No module of ckpt imports itself, however many others lie in between."""

import ast
from pathlib import Path

import networkx as nx

import ckpt


def import_graph(package):
    """An import counts wherever it stands: in a function, or under `if TYPE_CHECKING`, too."""
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): file
        for file in package.rglob("*.py")
    }
    graph = nx.DiGraph()
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph.add_edges_from((module, alias.name) for alias in node.names if alias.name in files)
            elif isinstance(node, ast.ImportFrom):
                folders = file.relative_to(package.parent).parts[: -node.level] if node.level else ()
                source = ".".join(filter(None, [*folders, node.module]))
                for alias in node.names:
                    imported = f"{source}.{alias.name}" if f"{source}.{alias.name}" in files else source
                    graph.add_edges_from([(module, imported)] if imported in files else [])
    return graph


def circles(graph):
    """Each group of modules that all import each other, directly or not."""
    return sorted(sorted(group) for group in nx.strongly_connected_components(graph) if len(group) > 1)


def test_no_modules_import_each_other():
    assert circles(import_graph(Path(ckpt.__file__).parent)) == []


def test_a_circle_is_found_through_every_kind_of_import(tmp_path):
    sources = {
        "__init__": "",
        "a": "if TYPE_CHECKING:\n    from toy.b import B",
        "b": "def f():\n    import toy.c",
        "c": "from toy import d",
        "d": "from .a import A",
        "e": "import os\nfrom toy import a",
    }
    (package := tmp_path / "toy").mkdir()
    for name, text in sources.items():
        (package / f"{name}.py").write_text(text)
    assert circles(import_graph(package)) == [["toy.a", "toy.b", "toy.c", "toy.d"]]
