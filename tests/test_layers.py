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
    "_model",
    "_methods _solvers",
    "_derivatives",
    "_inputs",
    "_geometry _margins _objective _optimizers _search _descent _fit _solve _max_margin _export"
    " _penalised _smooth _softmax _ranking _closed_form _discriminants _erasure",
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
        if module.parts[0] in ("_methods", "_solvers")
        and name.endswith(("jax.numpy", "lax", "_backend"))
    }
    # Only JAX can run an optimizer, which whitening serves, or take a derivative.
    assert named == {Path("_methods/whitening.py"), Path("_solvers/derivatives.py")}
