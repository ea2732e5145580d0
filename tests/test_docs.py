"""The code in docstrings, pages and examples, run with JAX's default settings as a user would."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdisc as jd

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: test_recipes.py runs the recipes, one of which needs PyTorch.
PAGES_TO_RUN = [p for p in PAGES if p.stem != "recipes" and BLOCK.search(p.read_text("utf-8"))]
DOCSTRINGS = [
    test
    for module in pkgutil.walk_packages(jd.__path__, "jaxdisc.")
    for test in doctest.DocTestFinder().find(
        importlib.import_module(module.name),
        globs={"jd": jd, "jax": jax, "jnp": jnp, "np": np, "optax": optax},
    )
    if test.examples
]
#: What each short example must print. Those that reproduce known results have their own tests.
OUTPUT = {
    "quickstart": (
        r"(?s)objective 53\.79.*accuracy 0\.958.*between 4\.13713\de-05 and 4\.13713\de-05\n"
        r" +SEPARABLE, CONVERGED.*separable: 0 1 2 3 4 5 6 7\n.*is NOT_SEPARABLE.*within \de-0[6-9]"
    ),
    "minibatches": r"held-out accuracy 0\.9[5-9]",
    "joint_network": r"accuracy 1\.000, margin 0\.\d+",
    "few_shot": r"before 0\.[78]\d+\n.*after 0\.9[3-9]",
    "tune_c": r"(?s)loss 0\.44.*step 60: C 0\.3[89]\d, held-out loss 0\.12\d, slope .0\.000",
    "many_hosts": r"holds 8192 of 8192 rows\nCONVERGED.*\naccuracy 0\.8[6-9]",
    "text": r"(?s)CONVERGED.*held-out accuracy 0\.[89].*asyncio: .*coroutine.*-> email",
    "streaming": r"margin 0\.[34]\d+ over 100000 rows",
}


@pytest.fixture(autouse=True)
def default_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize("test", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(test):
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


@pytest.mark.parametrize("page", PAGES_TO_RUN, ids=lambda page: page.name)
def test_page(page):
    """A page's blocks run in order in one namespace, and state their claims as assertions."""
    text, names = page.read_text("utf-8"), {}
    for block in BLOCK.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_above + block[1], page, "exec"), names)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!\w+:|#)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", OUTPUT)
def test_example(name, capsys, monkeypatch):
    script = ROOT / "examples" / f"{name}.py"
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(OUTPUT[name], capsys.readouterr().out)
