"""The shape of the source: imports point one way, and a method names no backend."""

import ast
from pathlib import Path

import pytest

import jaxdisc

ROOT = Path(jaxdisc.__file__).parent
#: From the bottom up. A module imports from its own layer, and from those before it.
LAYERS = [
    "_plane _status",
    "_runtime",
    "losses",
    "_linalg",
    "_measure",
    "_descent _optimizers",
    "_solvers",
    "_inputs",
    "_solving _closed_form",
    "_geometry _margins _objective _ranking _search _fit _solve _softmax _max_margin"
    " _discriminants _erasure _classes _standard_errors _export",
    "__init__",
    "plot sklearn",
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
MODULES = sorted(path.relative_to(ROOT) for path in ROOT.rglob("*.py"))


def imports(module):
    """Yield the full name of everything that a module imports."""
    for node in ast.walk(ast.parse((ROOT / module).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_imports_point_down(module):
    ours = [name.split(".") + ["__init__"] for name in imports(module)]
    levels = [LEVEL.get(name[1], LEVEL["__init__"]) for name in ours if name[0] == "jaxdisc"]
    assert max(levels, default=0) <= LEVEL[module.parts[0].removesuffix(".py")]


def test_no_method_names_a_backend():
    named = {
        module
        for module in MODULES
        for name in imports(module)
        if module.parts[0] == "_solvers" and name.endswith(("jax.numpy", "lax", "_backend"))
    }
    # Only JAX can take a derivative.
    assert named == {Path("_solvers/derivatives.py"), Path("_solvers/sensitivity.py")}
