"""Separate the breast-cancer data and the digits, and prove that digit 8 can't be separated."""

import warnings

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits

import jaxdisc as jd

x, y = load_breast_cancer(return_X_y=True)
result = jd.fit(x, y)  # optax's L-BFGS on the logistic loss, until the margin is positive
plane = result.plane
print(f"Breast cancer, {len(x)} x {x.shape[1]}, features up to {x.max():.0f}")
print(f"  {jd.Status(result.status).name} after {result.steps} steps")
print(f"  margin {result.margin:.2e}, accuracy {jd.accuracy(plane, x, y):.3f}")

nearest = int(jd.distance(plane, x).argmin())
projection = jd.project(plane, x[nearest])
print(f"  row {nearest} is nearest, at distance {jd.distance(plane, x[nearest]):.2e}")
print(f"  its projection is at distance {jd.distance(plane, projection):.2e}")

# This margin is tiny beside the features, so float32 stalls before the two bounds meet. They hold
# all the same. With jax.config.update("jax_enable_x64", True) they agree to eight digits.
with warnings.catch_warnings(action="ignore", category=jd.ConvergenceWarning):
    best = jd.max_margin(x, y)
print(f"  the largest margin is between {best.lower:.3e} and {best.upper:.3e}")
print(f"  {jd.Verdict(best.verdict).name}, {jd.Status(best.status).name}")

x, digit = load_digits(return_X_y=True)
result = jd.fit(x, digit == np.arange(10)[:, None])  # labels [10, n] make ten problems
print(f"\nEach digit against the rest, {len(x)} x {x.shape[1]}")
print("  digit  status        margin")
for k in range(10):
    print(f"  {k:5}  {jd.Status(result.status[k]).name:9}  {result.margin[k]:9.2e}")

# That fit found no plane for digit 8 proves nothing. A witness does: it weights the images so that
# the mean 8 is also a mean of other digits, and no plane can put one point on both of its sides.
eight = digit == 8
proof = jd.separability(x, eight)
weight = np.asarray(proof.witness, np.float64)
difference = weight[eight] @ x[eight] - weight[~eight] @ x[~eight]
print(f"\nDigit 8 against the rest is {jd.Verdict(proof.verdict).name}")
print(f"  a mean of {np.count_nonzero(weight[eight])} eights", end=" ")
print(f"equals a mean of {np.count_nonzero(weight[~eight])} other digits")
print(f"  to within {np.abs(difference).max():.0e} in every pixel, on a scale of 0 to 16")
