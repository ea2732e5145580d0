"""Name the public records, so that `jax.export` can serialise functions that take or return one."""

import jax

from jaxdisc._descent import History
from jaxdisc._discriminants import LDA
from jaxdisc._erasure import Eraser
from jaxdisc._fit import Fit
from jaxdisc._max_margin import MarginBounds
from jaxdisc._plane import Hyperplane
from jaxdisc._search import SearchInfo, SearchState
from jaxdisc._solve import Solution

# Saved programs hold these names, so they must outlive any renaming of the modules.
RECORDS = Hyperplane, Fit, History, Solution, MarginBounds, SearchState, SearchInfo, Eraser, LDA
for record in RECORDS:
    jax.export.register_namedtuple_serialization(
        record, serialized_name=f"jaxdisc.{record.__name__}"
    )
