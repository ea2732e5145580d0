"""Huge x of another dtype, or in a file, which a direct call reads a block at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdisc as jd
from jaxdisc._runtime import numpy_lazy

from helpers import assert_close, coins, f64, normal, peak_memory

N, D = 12_000, 50
# These are integers, which every dtype below holds exactly.
X = np.clip(np.round(20 * normal(0, N, D)), -127, 127)
SCORE = X @ normal(1, D) / 100
Y, KEPT = SCORE + normal(2, N) > 0, coins(3, N, p=0.7)
JOBS = {
    "logistic": lambda x: jd.solve(x, Y).plane,
    "folds": lambda x: jd.solve(x, Y, where=np.stack([KEPT, ~KEPT])).plane,
    "few rows": lambda x: jd.solve(x, Y, where=~KEPT).plane,
    "labelings": lambda x: jd.solve(x, Y ^ coins(4, 9, N, p=0.1)).plane,
    "hinge": lambda x: jd.solve(x, Y, loss="hinge", C=0.01).plane,
    "l1": lambda x: jd.solve(x, Y, l1_ratio=1, C=1e-4).plane,
    "unpenalised": lambda x: jd.solve(x, Y, C=np.inf).plane,
    "softmax": lambda x: jd.solve_softmax(x, Y * (1 + (X[:, 0] > 20 * normal(5, N)))).plane,
    "max_margin": lambda x: jd.max_margin(x, SCORE > 0, where=np.abs(SCORE) > 0.2).plane,
    "separability": lambda x: [jd.separability(x, Y).verdict],
    "mean_difference": lambda x: jd.mean_difference(x, Y, where=KEPT),
    "fisher": lambda x: jd.fisher(x, Y, where=KEPT),
    "eraser": lambda x: [jd.erase(jd.eraser(x, Y), X[:5])],
}


@pytest.fixture
def all_is_huge(monkeypatch):
    monkeypatch.setattr(numpy_lazy, "HUGE", 2**19)


def stored(x, form, folder):
    if not form.startswith("file"):
        return x.astype(jnp.dtype(form))
    np.save(folder / "x.npy", x.astype(form.split()[1]))
    return np.load(folder / "x.npy", mmap_mode="r")


@functools.cache
def expected(job):
    return f64(JOBS[job](X)[0])


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("form", ["float16", "bfloat16", "int8", "int64", "file f4", "file f8"])
def test_it_gives_what_float32_does(job, form, all_is_huge, tmp_path):
    found = f64(JOBS[job](stored(X, form, tmp_path))[0])
    assert np.linalg.norm(found - expected(job)) <= 2e-2 * np.linalg.norm(expected(job))


WIDE_JOBS = {
    "logistic": lambda x, y: jd.solve(x, y).plane,
    "folds": lambda x, y: jd.solve(x, y, where=np.stack([KEPT[: len(y)], y | ~y])).plane,
    "hinge": lambda x, y: jd.solve(x, y, loss="hinge", where=KEPT[: len(y)]).plane,
    "l1": lambda x, y: jd.solve(x, y, l1_ratio=1, C=0.01).plane,
    "softmax": lambda x, y: jd.solve_softmax(x, np.arange(len(y)) % 3).plane,
    "max_margin": lambda x, y: jd.max_margin(x, y).plane,
    "fisher": jd.fisher,
    "unshrunk": functools.partial(jd.fisher, shrinkage=0),
    "eraser": lambda x, y: [jd.eraser(x, y).probes],
}


@pytest.mark.parametrize("job", WIDE_JOBS)
@pytest.mark.parametrize("repeated", [False, True])
def test_wide_rows_give_what_float32_does(job, repeated, all_is_huge):
    rows = np.arange(D) % (D - 3 * repeated)
    x, y = X.T[rows], Y[rows]
    found, usual = (f64(WIDE_JOBS[job](a, y)[0]) for a in (x.astype(np.float16), x))
    assert np.linalg.norm(found - usual) <= 2e-2 * np.linalg.norm(usual)


@pytest.mark.parametrize("solver", [jd.solve, jd.fisher, jd.eraser])
def test_no_copy_of_wide_rows_is_made(solver, all_is_huge):
    x = normal(6, 400, 150_000).astype(np.float16)
    assert peak_memory(solver, x, Y[:400]) < 0.6 * 4 * x.size  # A sample of 27 rows weighs here.


@pytest.mark.parametrize("solver", [jd.solve, jd.fisher, jd.mean_difference, jd.eraser])
@pytest.mark.parametrize("filler", [1, np.nan])
def test_a_mask_copies_nothing(solver, filler, monkeypatch):
    monkeypatch.setattr(numpy_lazy, "HUGE", 2**19 if np.isnan(filler) else 2**40)
    x = normal(6, 100_000, 200)
    y, kept = x[:, 0] + normal(7, len(x)) > 0, coins(8, len(x), p=0.7)
    usual, x[~kept] = peak_memory(solver, x, y), filler
    assert peak_memory(solver, x, y, where=kept) < usual + 0.3 * x.nbytes


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_float16_is_named_unless_it_is_masked(value, all_is_huge):
    x = X.astype(np.float16)
    x[~KEPT] = value
    with pytest.raises(ValueError, match="NaN or inf"):
        jd.solve(x, Y)
    assert_close(jd.solve(x, Y, where=KEPT).objective, jd.solve(X[KEPT], Y[KEPT]).objective, 1e-4)


@np.errstate(invalid="ignore")
def test_every_float16_is_cast_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    np.testing.assert_array_equal(numpy_lazy.cast(values, np.float64), values.astype(float))


@pytest.mark.parametrize("form", ["float16", "int32", "file f8"])
@pytest.mark.parametrize("solver", [jd.solve, jd.fisher, jd.mean_difference, jd.eraser])
def test_no_copy_is_made(form, solver, all_is_huge, tmp_path):
    x = np.round(20 * normal(6, 200_000, 200))
    y, kept = x[:, 0] + 20 * normal(7, len(x)) > 0, coins(8, len(x), p=0.7)
    # What a call holds for each row and each block, it holds for float32 too.
    usual = peak_memory(solver, x, y)
    assert peak_memory(solver, stored(x, form, tmp_path), y, where=kept) < usual + 0.3 * x.nbytes


def with_dependent_columns(x):
    """Return x with a one-hot block and a copy of a column, all of which float16 holds."""
    return np.column_stack([x, np.eye(3)[np.arange(len(x)) % 3], x[:, 0]])


@pytest.mark.parametrize("form", ["float16", "int8", "file f8"])
def test_dependent_columns_give_the_least_norm_direction(form, all_is_huge, tmp_path):
    x = with_dependent_columns(X)
    classes = [f64(x[KEPT & (side == Y)]) for side in (True, False)]
    scatter = sum(len(rows) * np.cov(rows.T, bias=True) for rows in classes)
    right = np.linalg.pinv(scatter, 1e-10) @ (classes[0].mean(0) - classes[1].mean(0))
    w = f64(jd.fisher(stored(x, form, tmp_path), Y, where=KEPT, shrinkage=0).w)
    assert np.linalg.norm(w / np.linalg.norm(w) - right / np.linalg.norm(right)) < 1e-5


@pytest.mark.parametrize(
    "solver", [functools.partial(f, shrinkage=0) for f in (jd.fisher, jd.lda)] + [jd.eraser]
)
def test_no_copy_of_dependent_columns_is_made(solver, all_is_huge):
    x = np.round(20 * normal(6, 200_000, 200)).astype(np.float16)
    y = (x[:, 0] + 20 * normal(7, len(x)) > 0).astype(int)
    usual = peak_memory(solver, x, y)
    x = with_dependent_columns(x).astype(np.float16)
    assert peak_memory(solver, x, y) < usual + 0.3 * 4 * x.size


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_direct_solve_counts_its_steps(loss, capsys):
    result = jd.solve(X[:300], Y[:300], loss=loss, progress=True)
    assert f"solve: {int(result.steps)}step" in capsys.readouterr().err
    jd.solve_softmax(X[:300], Y[:300])
    assert not capsys.readouterr().err


def test_a_compiled_solve_refuses_to_show_progress():
    with pytest.raises(ValueError, match="progress=True needs a direct call"):
        jax.jit(functools.partial(jd.solve_softmax, n_classes=2, progress=True))(X, Y)
