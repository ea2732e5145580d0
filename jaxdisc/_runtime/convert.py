"""Turn whatever container holds the user's numbers into an array."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxdisc._plane import ArrayLike
from jaxdisc._runtime import jax_formats, sparse
from jaxdisc._runtime.sparse import Sparse

#: Sparse x is made dense if that takes no more values than this, or than its own arrays hold.
SMALL_MATRIX = 2**20
_LABEL_HINT = (
    "; for one class against the rest pass y == k, or number the classes with "
    "np.unique(y, return_inverse=True)"
)


def is_traced(value: Any) -> bool:
    """Return whether `value` belongs to a transformation, and so can't be looked at."""
    return isinstance(value, jax.core.Tracer)


def is_hidden(value: Any) -> bool:
    """Return whether `value` is traced, or held in part by other processes."""
    value = value.values if isinstance(value, Sparse) else value
    return is_traced(value) or (isinstance(value, jax.Array) and not value.is_fully_addressable)


def as_matrix(x: ArrayLike) -> Any:
    """Return x as `as_numbers` does, or as `Sparse` if it is sparse and that saves memory."""
    if isinstance(x, Sparse):
        return x
    if not sparse.is_sparse(x):
        return as_numbers("x", x)
    if x.ndim > 2:
        raise ValueError(
            f"sparse x must have shape [n, d], but has shape {x.shape}; reshape it, or use jax.vmap"
        )
    if not scipy.sparse.issparse(x):
        x = jax_formats.as_coordinates(x)
    is_scipy = scipy.sparse.issparse(x)
    stored = x.nnz if is_scipy else x.data.size
    if x.ndim < 2 or math.prod(x.shape) <= max(SMALL_MATRIX, 3 * stored):
        return as_numbers("x", x.toarray() if is_scipy else x.todense())
    x = sparse.from_scipy(x) if is_scipy else jax_formats.from_bcoo(x)
    return x.with_values(as_numbers("x", x.values))


def as_numbers(name: str, value: ArrayLike) -> Any:
    """Return `value` as a JAX or NumPy array of real numbers, with no digits lost."""
    if value is None:
        raise TypeError(f"{name} must be an array of numbers, not None")
    if not isinstance(value, jax.Array):
        value = _from_container(name, value)
    if getattr(value.dtype, "kind", "?") not in "biuf" and not _is_narrow(value.dtype):
        timed = getattr(value.dtype, "kind", "?") in "mM"
        advice = '; (t - start) / np.timedelta64(1, "D") turns times into numbers of days' * timed
        raise TypeError(f"{name} must hold real numbers, but its dtype is {value.dtype}{advice}")
    return value


def _is_narrow(dtype: np.dtype) -> bool:
    """Return whether a dtype is one of the numbers that JAX adds to NumPy's, such as bfloat16."""
    numeric = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
    return numeric and dtype.kind == "V"


def as_array(name: str, value: ArrayLike) -> Any:
    """Return `value` as an array that a compiled function can take as it is.

    It stays on the host if it came from there, so that a call is one transfer and one program.
    """
    if isinstance(value, Sparse):
        return value.with_values(as_array(name, value.values))
    array = as_numbers(name, value)
    if isinstance(array, jax.Array) or array.dtype.itemsize < 8:
        return array
    # JAX would wrap 64-bit integers into 32 bits. Floats too large become inf, which is caught.
    with np.errstate(over="ignore"):
        return array.astype(jnp.result_type(float), copy=False)


def for_compiling(arrays: Any) -> Any:
    """Return checked arrays as a compiled function takes them: narrowed, and padded if sparse."""

    def ready(a: Any) -> Any:
        return sparse.bucketed(as_array("x", a)) if isinstance(a, np.ndarray | Sparse) else a

    return jax.tree.map(ready, arrays, is_leaf=lambda a: isinstance(a, Sparse))


def is_frame(value: Any) -> bool:
    """Return whether `value` is a data frame, as pandas and polars have."""
    return hasattr(type(value), "columns") and hasattr(type(value), "dtypes")


def as_columns(name: str, frame: Any) -> list[np.ndarray] | None:
    """Return a frame's columns as numbers, or None if it can be trusted to convert itself.

    Asked for one array, polars would cast dates to numbers, and neither library names a bad column.
    """
    if all(map(_is_plain, set(frame.dtypes))):
        return None
    polars = hasattr(frame, "iter_columns")
    pairs = zip(frame.columns, frame.iter_columns(), strict=True) if polars else frame.items()
    return [as_numbers(f"column {label!r} of {name}", column) for label, column in pairs]


def _is_plain(dtype: Any) -> bool:
    """Return whether a dtype is one of NumPy's numbers, or a float or an integer of polars."""
    if hasattr(dtype, "is_float"):
        return dtype.is_float() or dtype.is_integer()
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _from_container(name: str, value: Any) -> Any:
    if is_frame(value) and (columns := as_columns(name, value)):
        return np.stack(columns, axis=1, dtype=float)
    is_torch = hasattr(type(value), "detach")
    if hasattr(type(value), "todense") or (is_torch and "sparse" in str(value.layout)):
        raise TypeError(f"{name} is sparse; densify it first, with .toarray() or .to_dense()")
    if is_torch:  # NumPy reads neither a tensor with a gradient nor torch's bfloat16.
        value = value.detach()
        if "bfloat16" in str(value.dtype):
            return np.asarray(value.view(sys.modules["torch"].int16)).view(jnp.bfloat16)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = np.ma.filled(value.astype(float), np.nan)
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:  # A list of traced numbers.
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "OUST":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if hasattr(value, "isna"):  # pandas gives objects for mixed or nullable columns.
        array = value.to_numpy(dtype=object, na_value=np.nan)
    try:
        return array.astype(float)
    except (TypeError, ValueError):
        found = list(dict.fromkeys(map(repr, array.ravel()[:1000].tolist())))
        words = [text for text in found if not text.lstrip("-")[:1].isdigit()] or found
        hint = _LABEL_HINT if name == "y" else ""
        raise ValueError(
            f"{name} must hold numbers, but holds {', '.join(words[:5])}{hint}"
        ) from None
