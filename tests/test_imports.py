"""No file of the package imports another that leads back to it.

The source is read, not run, so that imports inside functions and under TYPE_CHECKING count too:
they hide a circle from Python, but not from someone who has to understand the files in order.
"""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "jail"


def import_graph(package):
    """For each module, the modules of the package that its import statements name."""
    files = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")] = path
    graph = {}
    for module, path in files.items():
        folder = path.relative_to(package.parent).parent.parts
        named = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                named.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                start = folder[: len(folder) + 1 - node.level] if node.level else ()
                source = ".".join(filter(None, (*start, node.module)))
                for alias in node.names:
                    submodule = f"{source}.{alias.name}"
                    named.add(submodule if submodule in files else source)
        graph[module] = (named & files.keys()) - {module}
    return graph


def find_circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return None


def test_the_package_has_no_import_circle():
    graph = import_graph(PACKAGE)
    assert "jail.plan.model" in graph["jail.plan.build"]
    circle = find_circle(graph)
    assert not circle, " imports ".join(circle)


@pytest.mark.parametrize(
    "source",
    [
        "import top.a",
        "from top import a",
        "from . import a",
        "def later():\n    from top.a import name",
        "if TYPE_CHECKING:\n    from .a import name",
    ],
)
def test_a_circle_is_found_however_it_is_written(tmp_path, source):
    package = tmp_path / "top"
    package.mkdir()
    (package / "a.py").write_text("from top.b import name")
    (package / "b.py").write_text(source)
    assert set(find_circle(import_graph(package))) == {"top.a", "top.b"}
