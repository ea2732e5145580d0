"""`xp` in a direct call on a CPU. Whatever isn't named here is NumPy's own."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import get_lapack_funcs

from jaxdisc._runtime import lanes, numpy_sparse, plan
from jaxdisc._runtime.lanes import Lanes, aligned, in_turn, values
from jaxdisc._runtime.numpy_blocks import blockwise, fold_rows, fold_sparse_rows, map_rows  # noqa: F401
from jaxdisc._runtime.numpy_lazy import Lazy, Transposed, cast, lazily, product, read_as, rowwise  # noqa: F401
from jaxdisc._runtime.numpy_loops import (  # noqa: F401
    batch_max,
    broadcast_map,
    either,
    fori_loop,
    grouped,
    map_axes,
    map_in_threads,
    only_if,
    per_class,
    queued,
    scan,
    select,
    sum_rows,
    sweep_rows,
    vmap,
    when,
    while_loop,
)
from jaxdisc._runtime.numpy_order import (  # noqa: F401
    candidates,
    compare_pairs,
    count_nonzero,
    count_up_to,
    first_greatest,
    places_of_least,
    top_k,
)
from jaxdisc._runtime.numpy_sparse import dense_rows, segment_max, segment_sum  # noqa: F401
from jaxdisc._runtime.sparse import Sparse, from_scipy, to_scipy

# From this size on, it pays to see whether a condition is the same everywhere.
_LONG = 2048
_NUMBERS = np.float32, np.float64, np.int32
_SCALARS = *_NUMBERS, np.bool_
# SciPy's LAPACK has threads of its own, which would spin on the cores that NumPy's need. It starts
# none for a square up to this size.
_SMALL_SQUARE = 96
# Up to this size, a call for each square of a batch costs more than its factorisation.
_TINY_SQUARE = 24


def __getattr__(name: str) -> Any:
    return getattr(np, name)


def current_plan() -> plan.Plan:
    return plan.NUMPY


def device_count() -> int:
    return 1


# No derivative and no compiler looks at these arrays.


def stop_gradient(tree: Any) -> Any:
    return tree


def straight_through(value: Any, like: Any) -> Any:
    return value


barrier, checkpoint, has_derivatives = stop_gradient, stop_gradient, False

# Arrays

sum, max, min, any, all = (
    lanes.reduction(ufunc.reduce)
    for ufunc in (np.add, np.maximum, np.minimum, np.logical_or, np.logical_and)
)
argmax, cumsum = lanes.reduction(np.argmax), lanes.reduction(np.cumsum)
argsort = lanes.reduction(np.argsort)
stack, concatenate = lanes.joining(np.stack), lanes.joining(np.concatenate)


def broadcast_to(a: Any, shape: tuple[int, ...]) -> Any:
    return a + np.zeros(shape, a.dtype) if type(a) is Lanes else np.broadcast_to(a, shape)


round, diagonal, plain_exp = np.rint, in_turn(np.diagonal), np.exp


def full_like(a: Any, value: Any) -> Any:
    return np.full(a.shape, value, a.dtype) if a.ndim else a.dtype.type(value)


def zeros_like(a: Any) -> Any:
    return full_like(a, 0)


def ones_like(a: Any) -> Any:
    return full_like(a, 1)


def broadcast_to_rank(a: Any, rank: int) -> Any:
    return a[(None,) * (rank - a.ndim)]


def clip(a: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(a, low), high)


def sigmoid(a: Any) -> Any:
    return 1 / (1 + np.exp(-a))


def relu(a: Any) -> Any:
    """Return max(a, 0). In JAX its slope at 0 is 0."""
    return np.maximum(a, 0)


def log1p_of_fraction(t: Any) -> Any:
    """Return log(1 + t) for t in [0, 1]. NumPy's `log` is vectorised, and its `log1p` is not."""
    total = 1 + t
    return np.log(total) + (t - (total - 1)) / total


def rsqrt(a: Any) -> Any:
    return 1 / np.sqrt(a)


def where(condition: Any, a: Any, b: Any) -> Any:
    """Choose entry by entry. An operand that is chosen everywhere is not copied."""
    if type(condition) is np.bool_:
        kept, other = (a, b) if condition else (b, a)
        if type(other) in _SCALARS and type(kept) in (type(other), int, float):
            return type(other)(kept)
        if type(other) is int and type(kept) in (int, *_NUMBERS):
            return np.int32(kept) if type(kept) is int else kept
    plain = Lanes not in (type(condition), type(a), type(b))
    if plain and type(condition) is np.ndarray and condition.ndim == 1 and len(condition) < _LONG:
        return np.where(condition, a, b)
    if _covers(a, condition, b) and values(condition).all():
        return a
    if _covers(b, condition, a) and not values(condition).any():
        return b
    return np.where(condition, a, b)[()] if plain else Lanes(np.where(*aligned((condition, a, b))))


def _covers(a: Any, condition: Any, other: Any) -> bool:
    """Return whether `a` is long, and has the shape and dtype of a choice with the `other`."""
    if (a.data.size if type(a) is Lanes else getattr(a, "size", 0)) < _LONG:
        return False
    shape = np.broadcast_shapes(a.shape, *(getattr(b, "shape", ()) for b in (condition, other)))
    return shape == a.shape and getattr(other, "dtype", a.dtype) == a.dtype


def floor_to_power_of_two(a: Any) -> Any:
    power = np.ldexp(a.dtype.type(0.5), np.frexp(values(a))[1])
    return Lanes(power) if type(a) is Lanes else power


def compensated_sum(main: Any, small: Any) -> tuple[Any, Any]:
    """Return the sum of `main + small` over the first axis, as a main part and a small one."""
    if main.dtype != np.float64:
        total = sum(main, 0, dtype=np.float64) + sum(small, 0, dtype=np.float64)
        rounded = total.astype(main.dtype)
        return rounded, (total - rounded).astype(main.dtype)
    # Rump's extraction: adding a large number rounds the terms to a grid where sums are exact.
    large = 4 * sum(np.abs(main), 0)
    coarse = (main + large) - large
    return sum(coarse, 0), sum(main - coarse, 0) + sum(small, 0)


# Indices


def take(a: Any, index: Any) -> Any:
    """Return the entries of the first axis at a vector of indices."""
    if type(a) is np.ndarray and type(index) is np.ndarray:
        return a.take(index, axis=0) if a.ndim == 1 else a[index]
    if type(index) is not Lanes or type(a) is Sparse:
        return a[index]
    if type(a) is not Lanes:
        return Lanes(a[index.data])
    return Lanes(a.data[np.arange(len(a.data))[:, None], index.data])


@in_turn
def put(a: Any, index: Any, new: Any, *, in_place: bool = False) -> Any:
    """Return `a` with new entries at these indices, skipping those past its end."""
    a, inside = a if in_place else a.copy(), index < len(a)
    a[index[inside]] = new[inside]
    return a


def take_columns(x: Any, index: np.ndarray) -> Any:
    """Return some columns of dense or sparse x, in the same form."""
    if type(x) is Sparse:
        return from_scipy(to_scipy(x)[:, index])
    if type(x) is Lazy:
        return x.columns(index)
    return x.take(index, axis=1, mode="clip")


def with_room(count: Any, sizes: tuple[int, ...], run: Callable[[int], Any]) -> Any:
    """Return `run` of a length that holds `count` entries, from 1 up to the last of the sizes."""
    return run(int(clip(batch_max(count), 1, sizes[-1])))


# Linear algebra


def matmul(a: Any, b: Any) -> Any:
    return product(a, b) if type(b) in (Lazy, Transposed) else lanes.matmul(a, b)


def products(w: Any, x: Any, precision: Any = None) -> Any:
    """Return `[*P, *N]` dot products of `w: [*P, d]` with `x: [*N, d]`, at full precision."""
    if x.ndim != 2:
        return products(w, x.reshape(-1, x.shape[-1])).reshape(w.shape[:-1] + x.shape[:-1])[()]
    if w.ndim > 2:
        return products(w.reshape(-1, w.shape[-1]), x).reshape(*w.shape[:-1], len(x))
    if type(x) is Sparse:
        return numpy_sparse.products(w, x)
    if x.dtype == w.dtype:
        return matmul(w, x.T)
    return _by_blocks(lambda x: matmul(w, x.T), x, w)


def in_one_product(w: Any, b: Any, x: Any, signs: Any) -> Any:
    """Return `signs · (w·x + b)` as `ŵ·(signs x̂)`, or None if copying x would cost more.

    With many planes, each further pass over their scores takes a fifth as long as the product.
    """
    if type(x) is Sparse or x.ndim != 2 or values(w).size <= 2 * x.shape[1] ** 2:
        return None
    if signs is not None and values(signs).size != len(x):
        return None
    rows = np.ones((len(x), x.shape[1] + 1), w.dtype)
    rows[:, :-1] = x
    planes = concatenate([w, b[..., None]], axis=-1)
    if signs is None:
        return products(planes, rows)
    rows *= values(signs).reshape(-1, 1)
    if type(planes) is Lanes or planes.size < rows.size:
        return products(planes, rows)
    # Margins are reduced over the rows, which NumPy does fastest with the longer axis inside.
    return np.moveaxis(products(rows, planes), 0, -1)


def products_in_order(w: Any, x: Any) -> Any:
    """Return `products` for `w: [d]`, with every row summed in one order, which BLAS doesn't do."""
    if type(x) is Sparse:
        return products(w, x)
    planes = np.ascontiguousarray(values(w))
    f = _by_blocks(lambda x: np.einsum("...j,ij->...i", planes, np.ascontiguousarray(x)), x, w)
    return Lanes(f) if type(w) is Lanes else f


def _by_blocks(function: Callable[[Any], Any], x: Any, like: Any) -> Any:
    """Return `function(x)`, which ends in n, in another dtype. Only a block of x is ever cast."""
    if x.size <= plan.NUMPY.sweep:
        return function(cast(x[:], like.dtype))
    size = -(-plan.NUMPY.sweep // x.shape[1])
    blocks = (cast(x[i : i + size], like.dtype) for i in range(0, len(x), size))
    return concatenate([function(block) for block in blocks], axis=-1)


def row_products(a: np.ndarray, b: np.ndarray, precision: Any) -> Any:
    """Return the dot products along the last axis, with the others broadcast."""
    return np.vecdot(a, b)


def row_sum(r: Any, x: Any) -> Any:
    """Return `Σ rᵢ xᵢ` for `r: [n]`."""
    return numpy_sparse.row_sum(r, x) if type(x) is Sparse else matmul(r, x)


def widest_float() -> Any:
    """Return the dtype that solvers decide in."""
    return np.dtype(np.float64)


def rounded_to(a: Any, dtype: Any) -> Any:
    """Return the nearest values that `dtype` can hold, in the dtype of `a`."""
    return a.astype(dtype).astype(a.dtype)


def vdot(a: Any, b: Any) -> Any:
    """Return the sum of the products of entries, for arrays of one shape."""
    if type(a) is not Lanes and type(b) is not Lanes:
        return a.dot(b) if a.ndim == 1 else np.vdot(a, b)
    return Lanes(np.vecdot(values(a.ravel()), values(b.ravel())))


def narrow_difference(x: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return `x − centre` rounded to float32, with no wider copy on the way."""
    centre = centre.astype(x.dtype)  # It is made of entries of x.

    def narrow(x: np.ndarray) -> np.ndarray:
        return np.subtract(x, centre, out=np.empty(x.shape, np.float32), casting="same_kind")

    return rowwise(narrow, x)


def plus_diagonal(matrix: Any, value: Any) -> Any:
    """Return the matrix with a number or a vector added to its diagonal."""
    if (size := lanes.count((matrix, value))) is None:
        result = matrix.copy()
        result.ravel()[:: len(matrix) + 1] += value
        return result
    result, value = lanes.spread(matrix, size).copy(), lanes.spread(value, size)
    result.reshape(size, -1)[:, :: len(matrix) + 1] += value.reshape(size, -1)
    return Lanes(result)


@lanes.stacked
def qr(a: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.linalg.qr(a))


@lanes.stacked
def qr_r(a: np.ndarray, batched: bool = False) -> np.ndarray:
    return np.asarray(np.linalg.qr(a, mode="r"))


# LAPACK's iterations would fail on the NaN of bad input, which gets a status of its own.
@lanes.stacked
def principal_axes(a: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.linalg.svd(np.nan_to_num(a, posinf=0, neginf=0))[1:])


@lanes.stacked
def eigh(a: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(np.linalg.eigh(np.nan_to_num(a, posinf=0, neginf=0)))


def inverse_cholesky(matrix: Any, ridge: Any) -> Any:
    """Return L⁻ᵀ for `LLᵀ = matrix + ridge · I`, and raise the ridge until there is such an L."""
    if type(matrix) is Lanes and len(matrix) <= _TINY_SQUARE:
        with contextlib.suppress(np.linalg.LinAlgError):
            lower = np.linalg.cholesky(plus_diagonal(matrix, ridge).data)
            return Lanes(np.linalg.inv(lower.swapaxes(1, 2)))
    return _inverse_in_turn(matrix, ridge)


@in_turn
def _inverse_in_turn(matrix: np.ndarray, ridge: Any) -> np.ndarray:
    while ridge < 1:
        try:
            return _inverse_lower(plus_diagonal(matrix, ridge)).T
        except np.linalg.LinAlgError:
            ridge = 16 * ridge
    return np.eye(len(matrix), dtype=matrix.dtype)


def inverse_upper(r: np.ndarray) -> np.ndarray:
    """Return the inverse of an upper triangle, or NaN if it has none."""
    return np.linalg.inv(r) if np.diagonal(r).all() else np.full_like(r, np.nan)


def _inverse_lower(matrix: np.ndarray) -> np.ndarray:
    """Return L⁻¹. Halving the matrix turns nearly all the work into matrix products."""
    if len(matrix) <= _SMALL_SQUARE:
        potrf, trtri = get_lapack_funcs(("potrf", "trtri"), (matrix,))
        lower, failed = potrf(matrix, lower=True)
        if failed:
            raise np.linalg.LinAlgError
        return trtri(lower, lower=True)[0]
    half, inverse = len(matrix) // 2, np.zeros_like(matrix)
    first = inverse[:half, :half] = _inverse_lower(matrix[:half, :half])
    below = matrix[half:, :half] @ first.T
    second = inverse[half:, half:] = _inverse_lower(matrix[half:, half:] - below @ below.T)
    inverse[half:, :half] = -second @ (below @ first)
    return inverse
