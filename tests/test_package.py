import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest

import jaxdisc as jd

from helpers import coins, compilations, normal

IMPORT = """
import os, sys
import jax, optax, scipy.linalg, scipy.sparse

before = dict(jax.config.values), dict(os.environ)
loaded = set(sys.modules)
import jaxdisc

assert (dict(jax.config.values), dict(os.environ)) == before
added = {name.partition(".")[0] for name in set(sys.modules) - loaded}
core = {"jaxdisc", "jax", "jaxlib", "optax", "numpy", "scipy"}
assert added - sys.stdlib_module_names <= core, added
jax.config.update("jax_num_cpu_devices", 2)  # This raises once a backend has started.
"""


def test_importing_changes_no_setting_and_loads_no_optional_package():
    run = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_version_heads_the_changelog():
    changelog = (Path(__file__).parent.parent / "CHANGELOG.md").read_text("utf-8")
    assert re.search(r"^## (\d\S+)", changelog, re.MULTILINE)[1] == jd.__version__


def test_every_public_name_is_documented():
    assert [name for name in jd.__all__ if not getattr(jd, name).__doc__] == []


def test_the_records_of_fit_and_search_are_public():
    assert {"History", "Search", "SearchInfo", "SearchState"} <= set(jd.__all__)
    x, y, search = [[-1.0], [1.0]], [0, 1], jd.search(optax.sgd(1.0))
    state, info = jax.eval_shape(lambda: search.step(search.init(([0.0], 0.0)), x, y))
    history = jax.eval_shape(lambda: jd.fit(x, y, history=True)).history
    kinds = [jd.Search, jd.SearchState, jd.SearchInfo, jd.History]
    assert [type(record) for record in (search, state, info, history)] == kinds


@pytest.mark.parametrize(
    ("f", "count"),
    [
        *((f, 1) for f in (jd.normalize, jd.basis, jd.closest_to_origin, jd.to_augmented)),
        *((f, 2) for f in (jd.decision, jd.side, jd.predict, jd.signed_distance, jd.distance)),
        *((f, 2) for f in (jd.project, jd.reflect, jd.clearance)),
        *((f, 3) for f in (jd.functional_margins, jd.geometric_margins, jd.margin, jd.separates)),
        *((f, 3) for f in (jd.accuracy, jd.margin_loss, jd.objective)),
        (functools.partial(jd.smooth_margin, temperature=0.1), 3),
    ],
)
def test_off_a_cpu_a_call_is_one_program_and_new_values_compile_nothing(f, count, monkeypatch):
    monkeypatch.setattr("jaxdisc._runtime.door.is_direct", lambda _: False)
    for seed, expected in enumerate([1, 0]):
        # No other test has this shape, so the first call must compile.
        arguments = (normal(seed, 13), 0.5 + seed), normal(seed, 7, 13), coins(seed, 7)
        with compilations() as events:
            f(*arguments[:count])
        assert len(events) == expected
