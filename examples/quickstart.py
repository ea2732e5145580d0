"""Separate the breast-cancer data and the digits, and prove that digit 8 can't be separated."""

import jax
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

# fit stops at the first plane that separates, and max_margin finds the widest. This margin is so
# small beside the features that float32 may not close its two bounds.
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
