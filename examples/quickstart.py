"""Fit the breast-cancer data, find its largest margin, and prove which digits can be separated."""

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits

import jaxdisc as jd

x, y = load_breast_cancer(return_X_y=True)
result = jd.solve(x, y)  # a logistic regression, with no need to scale the features
plane = result.plane
print(f"Breast cancer, {len(x)} x {x.shape[1]}, features up to {x.max():.0f}")
print(f"  {jd.Status(result.status).name} after {result.steps} steps")
print(f"  objective {result.objective:.4f}, proved within {result.gap:.0e} of the optimum")
print(f"  accuracy {jd.accuracy(plane, x, y):.3f}, AUC {jd.auc(plane, x, y):.3f}")
print("  least sure of rows", *np.asarray(jd.nearest(plane, x, 3)[1]))

# Some plane makes no error at all, and max_margin finds the widest. Its margin is so small beside
# the features that float32 may not close the two bounds.
with jax.enable_x64(True):
    best = jax.device_get(jd.max_margin(x, y))
print(f"  the largest margin is between {best.lower:.6e} and {best.upper:.6e}")
print(f"  {jd.Verdict(best.verdict).name}, {jd.Status(best.status).name}")

x, digit = load_digits(return_X_y=True)
# Labels [10, n] make ten problems.
proof = jax.device_get(jd.separability(x, digit == np.arange(10)[:, None]))
print(f"\nEach digit against the rest, {len(x)} x {x.shape[1]}")
print("  separable:", *np.flatnonzero(proof.separable))

# The witness proves that no plane exists. It weights the images so that the mean 8 is also a mean
# of other digits, and no plane can put one point on both of its sides.
eight = digit == 8
weight = np.asarray(proof.witness[8], np.float64)
difference = weight[eight] @ x[eight] - weight[~eight] @ x[~eight]
print(f"\nDigit 8 against the rest is {jd.Verdict(proof.verdict[8]).name}")
print(f"  a mean of {np.count_nonzero(weight[eight])} eights", end=" ")
print(f"equals a mean of {np.count_nonzero(weight[~eight])} other digits")
print(f"  to within {np.abs(difference).max():.0e} in every pixel, on a scale of 0 to 16")
