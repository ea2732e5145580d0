"""The span of wide rows. The optimal w lies there, so a design needs only n + 1 columns.

Both forms hold that `design`, and can `lift` its planes to those of x and `project` them back.
"""

from typing import Any, NamedTuple

from jax import Array

from jaxdisc._linalg.coordinates import outlier_weights
from jaxdisc._linalg.factor import inverse_root, row_basis
from jaxdisc._linalg.gram import ROWS_PER_COLUMN
from jaxdisc._runtime import costs
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import matmul
from jaxdisc._solvers.design import Dense, about


class RoughSpan(NamedTuple):
    """The basis `rowsᵀ turn` in float32, from a Cholesky factor of the rows' Gram matrix."""

    design: Dense
    rows: Array
    turn: Array

    @classmethod
    def of(cls, x: Array, centre: Array, one: float) -> "RoughSpan":
        rows = xp.narrow_difference(x, centre)
        gram = matmul(rows, rows.T)
        turn = inverse_root(gram)
        return cls(Dense.of(matmul(gram, turn), xp.zeros(len(x), xp.float32), one), rows, turn)

    def lift(self, theta: Array) -> Array:
        w = matmul(matmul(theta[..., :-1], self.turn.T), self.rows)
        return xp.concatenate([w, theta[..., -1:]], axis=-1)

    def project(self, theta: Array) -> Array:
        u = matmul(matmul(theta[..., :-1], self.rows.T), self.turn)
        return xp.concatenate([u, theta[..., -1:]], axis=-1)


class _Compression(NamedTuple):
    """The n largest features as they are, and the `others` in the basis `Zᵀ turn` of their span.

    A Gram matrix is quick and needs no copy of x, but beside a large feature it loses the rest.
    """

    design: Any
    largest: Array
    others: Array
    turn: Array

    def lift(self, u: Array) -> Array:
        own, rest = u[: len(self.turn)], matmul(self.turn, u[len(self.turn) :])
        return xp.put(self.design.rmatvec(rest)[:-1], self.largest, own)

    def project(self, w: Array) -> Array:
        scores = self.design.matvec(xp.concatenate([self.others * w, xp.zeros(1, w.dtype)]))
        return xp.concatenate([xp.take(w, self.largest), matmul(scores, self.turn)])


class Span(NamedTuple):
    """An orthonormal `basis` by Householder's QR, which keeps the digits of each feature.

    Attributes:
        sizes: Those of the terms that make up each column of the design, which bound its rounding.
        compression: What takes many features to 2n before the QR, or None.
    """

    design: Dense
    basis: Array
    sizes: Array
    compression: _Compression | None

    @classmethod
    def of(cls, x: Array, centre: Array, one: float, used: Array | None) -> "Span":
        """Return the span of the `used` rows, in the dtype of the centre."""
        (n, d), compression = x.shape, None
        used = xp.ones(n, bool) if used is None else used
        if d > 2 * n and costs.gram_pays(costs.Size.of(x)):
            compression, rows, terms = _compressed(x, centre, used)
        else:
            rows = terms = xp.where(used[:, None], x - centre, 0)
        # Such rows are bad input, but a GPU's factorisations may never return from them.
        rows = xp.where(xp.isfinite(rows), rows, 0)
        shrink = xp.sqrt(outlier_weights(xp.sum(xp.abs(rows), axis=1), used))
        size = matmul(shrink, xp.abs(rows))
        z, basis_times = row_basis(lambda which: xp.take_columns(rows, which), size, shrink)
        basis, z = basis_times(None), xp.where(used[:, None], z, 0)
        sizes = matmul(matmul(shrink, xp.abs(terms)), xp.abs(basis)) / n
        return cls(Dense.of(z, xp.zeros(n, z.dtype), one), basis, sizes, compression)

    def lift(self, theta: Array) -> Array:
        w = matmul(self.basis, theta[:-1])
        w = w if self.compression is None else self.compression.lift(w)
        return xp.concatenate([w, theta[-1:]])

    def project(self, theta: Array) -> Array:
        w = theta[:-1] if self.compression is None else self.compression.project(theta[:-1])
        return xp.concatenate([matmul(w, self.basis), theta[-1:]])

    def posed(self, problem: Any) -> Any:
        """Return a problem of x in these coordinates."""
        return problem._replace(design=self.design, penalty=problem.penalty[-len(self.sizes) - 1 :])


def _compressed(x: Array, centre: Array, used: Array) -> tuple[_Compression, Array, Array]:
    """Return the compression, the rows in it, and the sizes of their terms."""
    (n, d), design, kept = x.shape, about(x, centre, 0.0), used.astype(centre.dtype)
    largest = xp.top_k(design.squares(kept)[:-1], n)
    others = xp.put(xp.ones_like(centre), largest, xp.zeros(n, centre.dtype))

    size = min(max(xp.current_plan().sweep // n, ROWS_PER_COLUMN * n), d)

    def add(block: Array, total: Array) -> Array:
        index = block * size + xp.arange(size, dtype=xp.int32)
        places = xp.minimum(index, d - 1)
        z = xp.take_columns(x, places) - xp.take(centre, places)
        z = z * xp.where(index < d, xp.take(others, places), 0)
        return total + matmul(z, z.T)

    gram = xp.fori_loop(xp.int32(0), xp.int32(-(-d // size)), add, xp.zeros((n, n), kept.dtype))
    gram = xp.where(used[:, None] & used, gram, 0)
    turn = inverse_root(gram) * kept[:, None]
    own = xp.where(used[:, None], xp.take_columns(x, largest) - xp.take(centre, largest), 0)
    rows = xp.concatenate([own, matmul(gram, turn)], axis=1)
    terms = xp.concatenate([own, matmul(xp.abs(gram), xp.abs(turn))], axis=1)
    return _Compression(design, largest, others, turn), rows, terms
