"""Separate the unscaled breast-cancer data, then fit each digit against the rest in one call."""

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

x, digit = load_digits(return_X_y=True)
result = jd.fit(x, digit == np.arange(10)[:, None])  # labels [10, n] make ten problems
print(f"\nEach digit against the rest, {len(x)} x {x.shape[1]}")
print("  digit  status        margin")
for k in range(10):
    print(f"  {k:5}  {jd.Status(result.status[k]).name:9}  {result.margin[k]:9.2e}")
