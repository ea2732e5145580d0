"""The design matrix Z, whose rows are `(xᵢ − centre, 1)`, or end in 0 if there is no intercept.

A method asks it for products, and never how it is stored. `matvec`, `rmatvec` and `sums` take one
plane, or the `[K, ...]` planes of a softmax. `one` is the value in Z's last column.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import sample_centre
from jaxdisc._linalg.gram import ROWS_PER_COLUMN
from jaxdisc._linalg.sampling import rough_median, spread_rows
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul
from jaxdisc._runtime.shards import take
from jaxdisc._runtime.sparse import Sparse

#: x of up to this many entries is copied. Beyond that, each product widens a block at a time.
COPIED = 2**19
# A column that lies within this many spreads of 0 loses no digit that counts to implicit centring.
_NEAR_ORIGIN = 16
# The weighted squares of a column with a greater spread than this may overflow float32.
_HUGE = 2.0**30


class Sums(NamedTuple):
    """Zθ and Zᵀr, and the sums of their terms' sizes, |Z||θ| and |Z|ᵀ|r|, which bound rounding."""

    scores: Array
    total: Array
    abs_scores: Any = None
    abs_total: Any = None


def each_plane(product: Callable[..., Any]) -> Callable[..., Any]:
    """Let a product with one plane's vectors take those of K planes."""

    @functools.wraps(product)
    def run(design: Any, *vectors: Array, **options: Any) -> Any:
        one = functools.partial(product, **options)
        return (
            one(design, *vectors) if vectors[0].ndim == 1 else xp.per_class(one, design, *vectors)
        )

    return run


class Dense(NamedTuple):
    """Z as an array, stored as its `[d + 1, n]` transpose."""

    columns: Array

    @classmethod
    def of(cls, x: Array, centre: Array, one: float) -> "Dense":
        """Return a copy of the rows, in the dtype of the centre."""
        z = x.T - centre[:, None]
        return cls(xp.concatenate([z, xp.full((1, len(x)), one, z.dtype)]))

    def matvec(self, theta: Array) -> Array:
        return matmul(theta, self.columns)

    def rmatvec(self, r: Array) -> Array:
        return xp.products(r, self.columns)

    def sums(self, theta: Array, r: Array, sized: bool) -> Sums:
        return _sums(self, Dense(xp.abs(self.columns)) if sized else None, theta, r)

    def gram(self, weight: Array) -> Array:
        """Return Zᵀ diag(weight) Z."""
        root = self.columns * xp.sqrt(weight)
        return matmul(root, root.T)

    def squares(self, weight: Array) -> Array:
        """Return the diagonal of `gram`."""
        return matmul(weight, xp.square(self.columns).T)

    def rows(self, places: Array | None) -> "Dense":
        """Return the rows at these places of each shard, or all."""
        return self if places is None else Dense(take(places, self.columns.T).T)

    def features(self, index: Array) -> "Dense":
        """Return the design of some columns of x."""
        return Dense(xp.concatenate([xp.take(self.columns, index), self.columns[-1:]]))

    def fold(self, step: Callable[..., Any], start: Any, weight: Array, tall: bool = True) -> Any:
        """Run `total = step(total, block, weight)` on `Dense` blocks. Stack the shards' totals.

        With `tall`, a block has several rows a column, to amortise a d × d update.
        """
        return step(start, self, weight)[None]

    def narrowed(self) -> "Dense":
        """Return the design for quick products in float32."""
        return Dense(self.columns.astype(xp.float32))


class Implicit(NamedTuple):
    """Z as products with x itself, dense or `Sparse`, from which the centre is taken afterwards."""

    x: Any
    centre: Array
    one: float

    @each_plane
    def matvec(self, theta: Array) -> Array:
        w = theta[:-1]
        return xp.products(w, self.x) + (self.one * theta[-1] - matmul(self.centre, w))

    @each_plane
    def rmatvec(self, r: Array) -> Array:
        total = xp.sum(r)[None]
        return xp.concatenate([xp.row_sum(r, self.x) - total * self.centre, self.one * total])

    def sums(self, theta: Array, r: Array, sized: bool) -> Sums:
        sizes = Implicit(abs(self.x), -xp.abs(self.centre), self.one) if sized else None
        return _sums(self, sizes, theta, r)

    def gram(self, weight: Array) -> Array:
        return _gram(self, weight, len(self.centre) + 1)

    @each_plane
    def squares(self, weight: Array) -> Array:
        x, centre, one = self
        if isinstance(x, Sparse):  # Its centre is 0.
            squares = x.with_values(xp.square(x.astype(centre.dtype).values))
            return Implicit(squares, centre, one).rmatvec(weight)
        squares = xp.sum_rows(lambda x, w: matmul(w, xp.square(x - centre)), x, weight)
        return xp.concatenate([squares, one * xp.sum(weight)[None]])

    def rows(self, places: Array | None) -> Dense:
        if places is None and isinstance(self.x, Sparse):
            places = xp.arange(len(self.x), dtype=xp.int32)[None]
        return Dense.of(take(places, self.x), self.centre, self.one)

    def features(self, index: Array) -> "Implicit":
        return self._replace(x=xp.take_columns(self.x, index), centre=xp.take(self.centre, index))

    def fold(self, step: Callable[..., Any], start: Any, weight: Array, tall: bool = True) -> Any:
        n, d = self.x.shape

        def add(total: Any, x: Array, weight: Array) -> tuple[Any, None]:
            return step(total, Dense.of(x, self.centre, self.one), weight), None

        if not isinstance(self.x, Sparse):
            return xp.sweep_rows(
                add, start, self.x, weight, fewest=ROWS_PER_COLUMN * d if tall else 1
            )[0]
        size = min(max(d, xp.current_plan().sweep // d), n)

        def add_block(block: Array, total: Any) -> Any:
            index = block * size + xp.arange(size, dtype=xp.int32)
            rows = xp.minimum(index, n - 1)
            return add(total, self.x[rows], xp.where(index < n, xp.take(weight, rows), 0))[0]

        return xp.fori_loop(xp.int32(0), xp.int32(-(-n // size)), add_block, start)[None]

    def narrowed(self) -> "Implicit":
        return Implicit(self.x.astype(xp.float32), self.centre.astype(xp.float32), self.one)


class Blocks(NamedTuple):
    """Z as large dense x, which is widened to the centre's dtype and centred a block at a time.

    Unless x is `far` from the origin, NumPy takes the centre off afterwards, which is faster.
    """

    x: Array
    centre: Array
    one: float
    far: Array

    @property
    def _implicit(self) -> Implicit:
        return Implicit(self.x, self.centre, self.one)

    @property
    def _is_swept(self) -> Array:
        return self.far | (self.x.dtype != self.centre.dtype)

    def matvec(self, theta: Array) -> Array:
        def by_blocks() -> Array:
            return self.sums(theta, xp.zeros((*theta.shape[:-1], len(self.x)), theta.dtype)).scores

        return xp.only_if(self._is_swept, by_blocks, lambda: self._implicit.matvec(theta))

    def rmatvec(self, r: Array) -> Array:
        def by_blocks() -> Array:
            return self.sums(xp.zeros((*r.shape[:-1], len(self.centre) + 1), r.dtype), r).total

        return xp.only_if(self._is_swept, by_blocks, lambda: self._implicit.rmatvec(r))

    @each_plane
    def sums(self, theta: Array, r: Array, *, sized: bool = False) -> Sums:
        def centred_after() -> Sums:
            sums = self._sweep(lambda x: x.astype(theta.dtype), theta, r, sized)
            moved = xp.concatenate([xp.sum(r) * self.centre, xp.zeros(1, r.dtype)])
            return Sums(sums.scores - matmul(self.centre, theta[:-1]), sums.total - moved)

        first = functools.partial(self._sweep, lambda x: x - self.centre, theta, r, sized)
        return xp.only_if(self.far | sized, first, centred_after)

    def _sweep(self, read: Callable[[Array], Array], theta: Array, r: Array, sized: bool) -> Sums:
        w, c = theta[:-1], self.one * theta[-1]

        def step(total: Array, x: Array, r: Array) -> tuple[Array, list[Array]]:
            z = read(x)
            forms = [(z, w, r), *([(xp.abs(z), xp.abs(w), xp.abs(r))] if sized else [])]
            columns = xp.stack([matmul(r, z) for z, _, r in forms])
            return total + columns, [xp.products(w, z) for z, w, _ in forms]

        totals, rows = xp.sweep_rows(step, xp.zeros((1 + sized, len(w)), w.dtype), self.x, r)
        columns = xp.sum(totals, axis=0)

        def with_ones(column: Array, r: Array) -> Array:
            return xp.concatenate([column, self.one * xp.sum(r)[None]])

        sums = Sums(rows[0] + c, with_ones(columns[0], r))
        if not sized:
            return sums
        return Sums(*sums[:2], rows[1] + xp.abs(c), with_ones(columns[1], xp.abs(r)))

    def gram(self, weight: Array) -> Array:
        return self._implicit.gram(weight)

    def squares(self, weight: Array) -> Array:
        return self._implicit.squares(weight)

    def rows(self, places: Array | None) -> Dense:
        return self._implicit.rows(places)

    def features(self, index: Array) -> "Blocks":
        return Blocks(*self._implicit.features(index), self.far)

    def fold(self, step: Callable[..., Any], start: Any, weight: Array, tall: bool = True) -> Any:
        return self._implicit.fold(step, start, weight, tall)

    def narrowed(self) -> Implicit:
        if self.x.dtype == xp.float32:
            return Implicit(self.x, self.centre.astype(xp.float32), self.one)
        z = xp.narrow_difference(self.x, self.centre)
        return Implicit(z, xp.zeros(len(self.centre), xp.float32), self.one)


class Turned(NamedTuple):
    """Z times a square `basis`."""

    design: Any
    basis: Array

    def lift(self, theta: Array) -> Array:
        """Return the plane of Z that has these coordinates."""
        return matmul(theta, self.basis.T)

    def matvec(self, theta: Array) -> Array:
        return self.design.matvec(self.lift(theta))

    def rmatvec(self, r: Array) -> Array:
        return matmul(self.design.rmatvec(r), self.basis)

    def gram(self, weight: Array) -> Array:
        return _gram(self, weight, len(self.basis))

    def rows(self, places: Array | None) -> Dense:
        return self._turn(self.design.rows(places))

    def fold(self, step: Callable[..., Any], start: Any, weight: Array) -> Any:
        return self.design.fold(lambda a, block, w: step(a, self._turn(block), w), start, weight)

    def _turn(self, block: Dense) -> Dense:
        return Dense(matmul(self.basis.T, block.columns))


class Shrunk(NamedTuple):
    """Z with its huge columns scaled down, so that their squares fit in float32.

    The penalty of such a column is negligible before and after, so the optimum hardly moves.
    """

    design: Any
    scale: Array

    @classmethod
    def of(cls, design: Any, x: Any, used: Array | None, centre: Array) -> "Shrunk":
        spread = rough_spread(x, used, centre)
        scale = xp.where(spread > _HUGE, _HUGE / spread, 1)
        return cls(design, xp.concatenate([scale, xp.ones(1, scale.dtype)]).astype(xp.float32))

    def lift(self, theta: Array) -> Array:
        return theta * self.scale

    def project(self, theta: Array) -> Array:
        return theta / self.scale

    def matvec(self, theta: Array) -> Array:
        return self.design.matvec(self.lift(theta))

    def rmatvec(self, r: Array) -> Array:
        return self.design.rmatvec(r) * self.scale

    def gram(self, weight: Array) -> Array:
        return _gram(self, weight, len(self.scale))

    def squares(self, weight: Array) -> Array:
        """Return the diagonal of `gram`, or 0 for a column that was scaled down."""
        return xp.where(self.scale < 1, 0, self.design.squares(weight))

    def rows(self, places: Array | None) -> Dense:
        return self._shrink(self.design.rows(places))

    def fold(self, step: Callable[..., Any], start: Any, weight: Array) -> Any:
        return self.design.fold(lambda a, block, w: step(a, self._shrink(block), w), start, weight)

    def _shrink(self, block: Dense) -> Dense:
        return Dense(block.columns * self.scale[:, None])


def centred(x: Any, used: Array | None, fit_intercept: bool, dtype: Any) -> tuple[Any, Array]:
    """Return the design for exact products in `dtype`, and its centre.

    That is a rough median of the `used` rows. A mean would follow an outlier.
    """
    one = float(fit_intercept)
    if isinstance(x, Sparse):
        x, centre = _centred_sparse(x, used, fit_intercept, dtype)
        return Implicit(x, xp.zeros_like(centre), one), centre
    centre, _ = sample_centre(xp.stop_gradient(x), used, fit_intercept, dtype)
    if x.size <= COPIED:
        return Dense.of(x, centre, one), centre
    spread = rough_spread(xp.stop_gradient(x), used, centre)
    return Blocks(x, centre, one, xp.any(xp.abs(centre) > _NEAR_ORIGIN * spread)), centre


def rough_spread(x: Any, used: Array | None, centre: Array) -> Array:
    """Return how far a few of the `used` rows lie from the centre, in each column."""
    distance = xp.abs(xp.take(x, spread_rows(len(x), used)) - centre)
    return xp.max(xp.where(xp.isfinite(distance), distance, 0), axis=0)


def about(x: Any, centre: Array, one: float) -> Any:
    """Return the design for exact products in the dtype of a given centre."""
    if isinstance(x, Sparse):
        return Implicit(x.astype(centre.dtype), centre, one)
    return Dense.of(x, centre, one) if x.size <= COPIED else Blocks(x, centre, one, xp.bool_(True))


def _centred_sparse(
    x: Sparse, used: Array | None, fit_intercept: bool, dtype: Any
) -> tuple[Sparse, Array]:
    """Centre the columns that every used row stores. The others lie within √n spreads of 0."""
    x, origin = x.astype(dtype) if x.size <= COPIED else x, xp.zeros(x.width, dtype)
    if not fit_intercept:
        return x, origin
    sample = xp.take(x, spread_rows(len(x), used)[1::3])

    def moved() -> tuple[Sparse, Array]:
        stored = x.values != 0
        count = xp.segment_sum(stored.astype(xp.int32), x.columns, x.width)
        full = count == (len(x) if used is None else xp.sum(used))
        centre = xp.where(full, rough_median(sample), 0).astype(dtype)
        return x.with_values(xp.where(stored, x.values - xp.take(centre, x.columns), 0)), centre

    return xp.only_if(xp.any(xp.all(sample != 0, axis=0)), moved, lambda: (x, origin))


def _sums(design: Any, sizes: Any, theta: Array, r: Array) -> Sums:
    sums = design.matvec(theta), design.rmatvec(r)
    if sizes is None:
        return Sums(*sums)
    return Sums(*sums, sizes.matvec(xp.abs(theta)), sizes.rmatvec(xp.abs(r)))


def _gram(design: Any, weight: Array, width: int) -> Array:
    zero = xp.zeros((width, width), weight.dtype)
    return xp.sum(design.fold(lambda total, block, w: total + block.gram(w), zero, weight), axis=0)
