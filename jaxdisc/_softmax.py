"""`solve_softmax`: the checks of many classes. `solve` does the rest."""

from typing import Any

from jaxdisc._inputs.arguments import as_rows, as_table, batch_shape
from jaxdisc._inputs.classes import count_classes
from jaxdisc._inputs.columns import names_columns
from jaxdisc._inputs.data import as_init, report
from jaxdisc._plane import ArrayLike
from jaxdisc._solve import ADVICE, Solution, run_checked
from jaxdisc._solvers.curves import CrossEntropy

# The scores and the planes of a problem are indexed by 32-bit integers.
_MOST_VALUES = 2**31


@names_columns
def solve_softmax(
    x: ArrayLike,
    y: ArrayLike,
    *,
    n_classes: int | None = None,
    C: ArrayLike = 1.0,
    l1_ratio: ArrayLike = None,
    sample_weight: ArrayLike = None,
    where: ArrayLike = None,
    fit_intercept: bool = True,
    init: Any = None,
    rtol: ArrayLike = None,
    max_steps: int = 2000,
    progress: bool = False,
) -> Solution:
    """Minimise `Σₖ ½‖wₖ‖² + C Σ sᵢ (log Σₖ exp fₖ(xᵢ) − f_yᵢ(xᵢ))`, and prove the result.

    This is multinomial logistic regression. It takes the arguments of `solve`, batches as that
    does, and has the same derivatives. `plane.w` is `[*B, K, d]`, the intercepts sum to 0, and
    `dual` is `[*B, K, n]` probabilities. With an intercept, a class that has no kept row gets
    w = 0 and b = −inf.

    Args:
        y: `[*B, n]` integer labels from 0 up.
        n_classes: K. Left at None it is one more than the greatest kept label, which can't be
            traced. With an intercept, removed rows whose labels go on from there count too.

    >>> result = jd.solve_softmax([[0.0], [1.0], [2.0]], [0, 1, 2], C=100)
    >>> jd.decision(result.plane, [[-5.0], [1.0]]).argmax(axis=0)
    Array([0, 1], dtype=int32)
    """
    x = as_table(x)
    rows = as_rows(x, y, sample_weight, where)
    batch_shape(rows)
    classes, init = count_classes(rows, n_classes, bool(fit_intercept)), as_init(init, x)
    if classes * max(x.shape) >= _MOST_VALUES:
        raise ValueError(
            f"{classes} classes and x of shape {x.shape} need 2**31 or more scores or "
            "coefficients; number the classes from 0, as np.unique(y, return_inverse=True) does"
        )
    if init is not None and init.w.shape[-2:-1] != (classes,):
        raise ValueError(
            f"init has w of shape {init.w.shape}, but needs a plane for each of {classes} classes"
        )
    loss = CrossEntropy(classes)
    result = run_checked(loss, fit_intercept, x, rows, C, rtol, max_steps, init, l1_ratio, progress)
    report(result, x, rows, ADVICE)
    return result
