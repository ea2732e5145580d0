"""Pictures of planes, margins, paths, searches and losses. Needs the extra `plot`.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes. None shows or saves
the figure, or changes a setting of matplotlib.
"""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("jaxdisc.plot needs matplotlib: install jaxdisc with the extra 'plot'")

from jaxdisc.plot._history import history
from jaxdisc.plot._losses import losses
from jaxdisc.plot._margins import margins
from jaxdisc.plot._path import path
from jaxdisc.plot._plane import plane

__all__ = ["history", "losses", "margins", "path", "plane"]
