"""Pictures of planes, margins, paths, searches and losses. Needs the extra `plot`.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes. None shows or saves
the figure, or changes a setting of matplotlib.

`plane` and `margins` take the dense containers and the labels that `jd.margin` takes, and compute
in float64. A batch of problems, w = 0, NaN in the plane or in a kept row, and a mask that keeps
nothing each raise a `ValueError`. To draw one plane of a batch, pass `(plane.w[k], plane.b[k])`.
Names are shown as written, never as mathtext.

For an estimator, pass `(model.coef_, model.intercept_)` as the plane, and
`np.searchsorted(model.classes_, y)` as the labels.
"""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("jaxdisc.plot needs matplotlib: install jaxdisc with the extra 'plot'")

from jaxdisc.plot._geometry import geometry
from jaxdisc.plot._history import history
from jaxdisc.plot._losses import losses
from jaxdisc.plot._margins import margins
from jaxdisc.plot._path import path
from jaxdisc.plot._plane import plane

__all__ = ["geometry", "history", "losses", "margins", "path", "plane"]
