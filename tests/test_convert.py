import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxdisc as jd

from helpers import assert_close, f32, margin64

W, X, Y = np.array([1, 2]), np.array([[1, 0], [0, 1], [1, 1]]), np.array([0, 1, 1])


def from_pandas(dtype):
    return lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a).astype(dtype)


CONTAINERS = {
    "list": lambda a: a.tolist(),
    "int64": np.asarray,
    "uint8": np.uint8,
    "float64": np.float64,
    "big-endian": lambda a: a.astype(">f4"),
    "object": lambda a: a.astype(object),
    "jax": jnp.asarray,
    "pandas": from_pandas(float),
    "pandas nullable": from_pandas("Int64"),
}


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_containers_give_the_same_float32(wrap):
    value = jd.geometric_margins((wrap(W), -1.5), wrap(X), wrap(Y))
    assert value.dtype == np.float32
    assert_close(value, np.array([0.5, 0.5, 1.5]) / np.sqrt(5))


def test_bool_features_and_mixed_frames():
    frame = pd.DataFrame({"flag": X[:, 0] > 0, "count": X[:, 1]})
    for x in (X > 0, frame):
        assert_close(jd.decision((W, -1.5), x), [-0.5, 0.5, 1.5])


def test_pandas_columns_as_labels_and_masks():
    y, where = pd.DataFrame({"y": Y}), pd.Series([False, False, True])
    for mask in (where, where.astype("boolean")):
        assert_close(jd.margin((W, -1.5), X, y, where=mask), 1.5 / np.sqrt(5))


def test_missing_values_become_nan():
    frame = pd.DataFrame({"a": [1, None, 1], "b": [0, 1, 1]}, dtype="Int64")
    for x in (frame, np.ma.masked_array(X, frame.isna())):
        assert_close(jd.decision((W, -1.5), x), [-0.5, np.nan, 1.5])


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    w = torch.tensor(f32(W), requires_grad=True)
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        x = torch.tensor(X, dtype=dtype)
        value = jd.margin((w, torch.tensor(-1.5)), x, torch.tensor(Y))
        assert_close(value, margin64((W, -1.5), X, Y))
    with pytest.raises(TypeError, match="densify"):
        jd.decision((w, 0.0), x.to_sparse())


@pytest.mark.parametrize("sparse", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_only_x_may_be_sparse(sparse):
    assert_close(jd.decision((W, -1.5), sparse(X)), [-0.5, 0.5, 1.5])
    with pytest.raises(TypeError, match="w is sparse; densify"):
        jd.decision((sparse(X), 0.0), X)


def test_large_integers_do_not_wrap():
    assert_close(jd.decision(([1], 0), np.array([[2**40]])), [2.0**40])


def test_a_list_may_hold_traced_numbers():
    assert_close(jax.jit(lambda a: jd.decision(([a, 2.0], 0.0), X))(1.0), X @ W)


@pytest.mark.parametrize(
    ("given", "expected"),
    [(np.float64, np.float64), (np.int32, np.float64), (np.float32, np.float32)],
)
def test_dtypes_follow_the_input_under_x64(given, expected, x64):
    plane, x = (W.astype(given), -1.5), X.astype(given)
    for f in (jd.margin, jd.accuracy, jd.margin_loss, jd.objective):
        assert jax.eval_shape(lambda f=f: f(plane, x, Y)).dtype == expected
    assert jax.eval_shape(lambda: jd.project(plane, x)).dtype == expected
    assert_close(jd.margin(plane, x, Y), margin64(plane, x, Y), rtol=4 * np.finfo(expected).eps)
