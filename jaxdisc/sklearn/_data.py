"""The checks of an estimator's data, and the weight of each row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, validate_data

from jaxdisc._runtime.convert import as_columns, is_frame
from jaxdisc._runtime.jax_formats import as_scipy
from jaxdisc._runtime.sparse import is_sparse


class TrainingSet(NamedTuple):
    """Checked training data.

    Attributes:
        x: `[n, d]` finite numbers, in the caller's dtype, as an array or SciPy's CSR.
        y: `[n]` labels, as given.
        classes: The sorted labels that have any weight.
        members: `[classes, n]`: which rows each class has.
        weight: `[n]` sample weights, which are 0 in every class that is left out.
        factors: Each class's weight, or None to balance them.
        device: The accelerator that X lay on, or None.
        names: Those of X's columns, or None.
    """

    x: Any
    y: np.ndarray
    classes: np.ndarray
    members: np.ndarray
    weight: np.ndarray
    factors: np.ndarray | None
    device: Any
    names: Any

    @property
    def positive(self) -> np.ndarray:
        """`[planes, n]` labels: the second of two classes, or each of more against the rest."""
        return self.members[1:] if len(self.classes) == 2 else self.members

    def with_class_weight(self, weight: np.ndarray) -> np.ndarray:
        """Return `[n]` weights times their classes' weights. Balancing keeps their sum."""
        codes, factors = self.members.argmax(axis=0), self.factors
        if factors is None:
            totals = np.bincount(codes, weight, len(self.classes))
            factors = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)
        return weight * factors[codes]


def as_sample(estimator: Any, X: Any, y: Any, sample_weight: Any, class_weight: Any) -> TrainingSet:
    """Return checked training data, and record its features on the estimator."""
    x, y = validate_data(estimator, readable("X", X), readable("y", y), accept_sparse="csr")
    if y.dtype.kind not in "biu" or np.ptp(y.astype(float)) > 1:  # Binary labels need no check.
        check_classification_targets(y)
    classes, codes = np.unique(y, return_inverse=True)
    weight, factors = _as_weights(sample_weight, len(y)), _as_factors(class_weight, classes)
    if factors is not None:
        weight = np.where(factors[codes] > 0, weight, 0)
    (kept,) = np.nonzero(np.bincount(codes, weight))
    if not len(kept):
        raise ValueError("every row's weight is zero, so there is nothing to fit")
    if len(kept) == 1:
        among = " among the rows of nonzero weight" if len(classes) > 1 else ""
        raise ValueError(
            f"y holds only one class{among}, {classes.tolist()[kept[0]]!r}; "
            "a classifier needs at least two"
        )
    members = codes == kept[:, None]
    stored = getattr(X, "data", None) if is_sparse(X) else X
    devices = stored.devices() if isinstance(stored, jax.Array) else ()
    device = next((device for device in devices if device.platform != "cpu"), None)
    factors = None if factors is None else factors[kept]
    names = getattr(estimator, "feature_names_in_", None)
    return TrainingSet(x, y, classes[kept], members, weight, factors, device, names)


def readable(name: str, value: Any) -> Any:
    """Return a tensor or bfloat16 data as NumPy's, sparse data as SciPy's, or else `value`."""
    if name == "X" and is_frame(value):
        as_columns(name, value)  # Unlike scikit-learn, it names a column that holds no numbers.
    if is_sparse(value) and not scipy.sparse.issparse(value):
        return as_scipy(value) if value.ndim == 2 else np.asarray(value.todense())
    if not hasattr(type(value), "detach"):
        narrow = getattr(getattr(value, "dtype", None), "name", None) == "bfloat16"
        return np.asarray(value).astype(np.float32) if narrow else value
    if "sparse" in str(value.layout):
        raise TypeError(f"{name} is sparse; densify it first, with .to_dense()")
    # NumPy has no bfloat16.
    return (value.float() if "bfloat16" in str(value.dtype) else value).numpy(force=True)


def _as_weights(sample_weight: Any, n: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n)
    weight = readable("sample_weight", sample_weight)
    weight = np.full(n, weight) if np.isscalar(weight) else np.asarray(weight)
    if weight.shape != (n,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {n} rows")
    weight = check_array(weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if (weight < 0).any():
        row = np.argmax(weight < 0)
        raise ValueError(f"sample_weight must not be negative, but row {row} has {weight[row]}")
    return weight


def _as_factors(class_weight: Any, classes: np.ndarray) -> np.ndarray | None:
    if isinstance(class_weight, str) and class_weight == "balanced":
        return None
    given, labels = {} if class_weight is None else class_weight, classes.tolist()
    if not isinstance(given, Mapping):
        raise ValueError(
            "class_weight must be None, 'balanced' or a dict from labels to weights, "
            f"but is {class_weight!r}"
        )
    # A fold may lack a class that the dict names, so a spare key alone is no mistake.
    unknown = [key for key in given if key not in labels]
    if unknown and any(label not in given for label in labels):
        raise ValueError(f"class_weight names {unknown}, but the classes of y are {labels}")
    for label, factor in given.items():
        if not (isinstance(factor, int | float | np.number) and 0 <= factor < np.inf):
            raise ValueError(
                f"class_weight must be finite and not negative, but gives {label!r} {factor!r}"
            )
    return np.array([given.get(label, 1) for label in labels], np.float64)
