"""Check a result of logistic `solve` at C = inf, by linear programming and Newton's method."""

import exact
import numpy as np
from scipy.optimize import linprog
from scipy.special import expit
from soak_checks import RTOL, SHORT, require

from jaxdisc import Status

# A singular value is real above this many eps of the first. Below, rounding x could remove it.
_REAL = 1000
# A direction of recession may lower a margin by this many eps, if it raises one by the second.
_LOWERED, _RAISED = 1000, 1e-3
_STEPS = 50


def check_unpenalised(x, sign, weight, result):
    """Raise `FalseClaim` or `Uncertified` unless the status, the objective and w are true."""
    status, eps, rtol = Status(int(result.status)), np.finfo(x.dtype).eps, RTOL[x.dtype]
    if status in SHORT:
        return
    x, sign, weight = (a[weight > 0].astype(float) for a in (x, sign, weight))
    centre = np.median(x, axis=0)
    unit = np.quantile(np.abs(x - centre), 0.9, axis=0)
    unit = np.where(unit > 0, unit, np.maximum(np.abs(x - centre).max(axis=0), 1e-300))
    a = sign[:, None] * np.c_[(x - centre) / unit, np.ones(len(x))]
    level = a / np.linalg.norm(a, axis=1, keepdims=True)
    if status == Status.UNBOUNDED:
        best = linprog(-level.sum(axis=0), -level, np.full(len(x), _LOWERED * eps), bounds=(-1, 1))
        require((level @ best.x).max() > _RAISED, "UNBOUNDED with no direction of recession")
        return
    require(status == Status.CONVERGED, f"good input ended {status.name}")

    w = np.asarray(result.plane.w, float)
    theta = np.r_[w * unit, float(result.plane.b) + w @ centre]
    _, sizes, axes = np.linalg.svd(level, full_matrices=False)
    basis = axes[sizes > _REAL * eps * (1 + np.max(np.abs(centre) / unit)) * sizes[0]].T
    for _ in range(_STEPS):
        slope, z = expit(-a @ theta), a @ basis
        hessian = (z.T * (weight * slope * expit(a @ theta))) @ z
        step = basis @ np.linalg.lstsq(hessian, (weight * slope) @ z, 1e-30)[0]
        theta = theta + step
        if np.abs(level @ step).max() < exact.ACCURACY * rtol**0.5:
            break
    else:
        require(False, "CONVERGED where Newton's method runs away")
    excess = float(result.objective) / (weight @ np.logaddexp(0, -a @ theta)) - 1
    require(excess <= rtol, "objective off", excess=excess)
    if basis.shape[1] == len(theta) and w.any():
        error = np.linalg.norm(w - theta[:-1] / unit) / np.linalg.norm(theta[:-1] / unit)
        require(error <= rtol**0.5, "w off", relative=error)
