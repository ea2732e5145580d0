"""What steps and Hessians cost on `[n, k]` rows, and so which of them a solver should take."""

import math
from typing import Any, NamedTuple

from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.sparse import Sparse

#: A square of this side takes 1 GB in float32, and factoring it takes several.
LARGEST_SQUARE = 16_384
# Sparse x may take a square of this side, or one with as many entries as x.
_SMALL_SQUARE = 2048
# A sample of this many rows a column gives a Hessian that cuts the error sixfold a step.
_ROWS_PER_COLUMN = 6
# A sample grows beyond that while it is cheap, up to this many values.
_LARGE_SAMPLE = 2**23
# A working set has this many rows a column, one row in so many, or so many: whichever is most.
_WORKING_PER_COLUMN, _WORKING_SHARE, _FEWEST_WORKING = 3, 20, 768
# The margins' working sets have this many rows a column, or so many. They pay once x holds so many
# sets, and a product with x costs this part of a Hessian.
_GENERATED_PER_COLUMN, _FEWEST_GENERATED, _FEWEST_SETS, _HESSIAN_PART = 12, 256, 8, 24
# A step is limited by memory: it takes as long as this many multiplications for each entry of z.
_STEP_COST = 18
# Products with a short side run as if it were this much longer.
_SHORT_SIDE = 200
# In a batch, the work on each margin takes as long as this many multiplications.
_ROW_COST = 400
# A matrix-free preconditioner takes this many dense rows, or this part of the short side.
_RANK, _RANK_PART = 512, 16
# A solve builds about this many Hessians, or takes about so many matrix-free steps. A square with
# a side under the last is quick in any case.
_HESSIANS, _USUAL_STEPS, _LEAST_SIDE = 3, 120, 512
# The Hessians of all classes may hold as many values as x, or so many.
_SMALL_ARRAY = 2**25
# A QR of under this many multiplications takes a few milliseconds.
_QUICK_QR = 2**24


class Size(NamedTuple):
    """The size of a design matrix.

    Attributes:
        nonzeros: How many values it stores if it is sparse, and otherwise None.
        factored: Whether solvers factor a square of its short side. If not they are matrix-free.
        classes: How many planes a problem has.
    """

    n: int
    d: int
    nonzeros: int | None
    factored: bool
    classes: int = 1

    @classmethod
    def of(cls, x: Any) -> "Size":
        """Return the size of dense or sparse x, which is `factored` if there is room for that."""
        n, d = x.shape
        if isinstance(x, Sparse):
            room = min(max(_SMALL_SQUARE, math.isqrt(x.size)), LARGEST_SQUARE)
            return cls(n, d, x.size, d <= min(n, room))
        return cls(n, d, None, min(n, d) <= LARGEST_SQUARE)

    @property
    def k(self) -> int:
        """The short side."""
        return min(self.n, self.d)

    @property
    def has_square(self) -> bool:
        """Whether a Hessian is held as a d × d square, and not as rows."""
        return self.factored and self.d <= self.n

    @property
    def stored(self) -> int:
        return self.n * self.d if self.nonzeros is None else self.nonzeros


def hessian_rows(size: Size) -> int:
    """Return how many rows a Hessian is built from: more where they cost little beside a step."""
    n, k = size.n, size.k
    if not size.factored:
        return 0 if size.nonzeros is not None else max(min(_RANK, k // 4), k // _RANK_PART, 1)
    cheap = 2 * _STEP_COST * size.stored // k**2, int(_overhead() / (k * (k + _SHORT_SIDE)))
    rows = max(_ROWS_PER_COLUMN * k, min(max(cheap), _LARGE_SAMPLE // k))
    return n if 2 * rows > n else rows


def hessian_values(size: Size) -> int:
    """Return how many values a problem holds to build and apply its Hessian."""
    rows = hessian_rows(size)
    one = 4 * size.k**2 + 2 * size.k * rows if size.factored else rows * (4 * rows + 3 * size.d)
    if not own_hessians(size):
        return one
    return one * size.classes if hessians_at_once(size) else one + size.classes * size.k**2


def own_hessians(size: Size) -> bool:
    """Return whether each class of a softmax gets its own Hessian, and not a share in one."""
    kept = size.k if size.has_square else hessian_rows(size)
    return size.classes * kept * size.k <= max(size.stored, _SMALL_ARRAY)


def hessians_at_once(size: Size) -> bool:
    """Return whether to build those side by side. In turn, only their squares add up."""
    samples = size.classes * hessian_rows(size) * size.k
    return not size.has_square or 2 * samples <= xp.current_plan().memory


def working_rows(size: Size) -> int:
    """Return on how many rows the hinge is finished."""
    share = min(size.n // _WORKING_SHARE, size.stored // (2 * size.k), _LARGE_SAMPLE // size.k)
    rows = max(_WORKING_PER_COLUMN * size.k, share, _FEWEST_WORKING)
    return size.n if 4 * rows > 3 * size.n else rows


def generated_rows(size: Size) -> int | None:
    """Return on how many rows at a time to bracket the margin, or None if that saves nothing."""
    rows = max(_GENERATED_PER_COLUMN * size.d, _FEWEST_GENERATED)
    pays = size.n >= _FEWEST_SETS * rows and _HESSIAN_PART * size.stored >= rows * size.d**2
    return rows if pays and size.factored else None


def hessian_cost(size: Size) -> float:
    """Return the time of building and inverting a Hessian, in steps."""
    work = (hessian_rows(size) + 2 * size.k) * size.k * (size.k + _SHORT_SIDE)
    return work / (_STEP_COST * size.stored + _overhead())


def matrix_free_steps(size: Size) -> int:
    """Return how many matrix-free steps to try before factoring, which may be none."""
    steps = _HESSIANS * hessian_cost(size._replace(factored=True))
    return round(steps) if steps >= _USUAL_STEPS and size.k >= _LEAST_SIDE else 0


def gram_pays(size: Size) -> bool:
    """Return whether the QR of wide rows takes long enough to try their Gram matrix first."""
    return size.n * size.stored >= _QUICK_QR


def patience(size: Size) -> int:
    """Return the steps of a batch that take a little longer than a Hessian for each problem."""
    n, k = size.n, size.k
    return math.ceil(1.5 * (hessian_rows(size) + 2 * k) * k * k / (n * (2 * k + _ROW_COST)))


def _overhead() -> float:
    return xp.current_plan().overhead
