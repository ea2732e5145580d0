"""The accurate sums of sparse rows.

Centring would fill the rows in. So the products are taken uncentred, in twice the precision, and
the centre's part is subtracted afterwards.
"""

import functools
from collections.abc import Callable

import numpy as np
from jax import Array

from jaxdisc._linalg.design import Design, stored_entries
from jaxdisc._linalg.double_word import add, product
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import dot_rounding, epsilon, matmul
from jaxdisc._runtime.sparse import Sparse

# Each extraction takes the leading digits of the terms out of what is added with rounding.
_EXTRACTIONS = 2
# Arithmetic on a main and a small part is right to this many eps².
_ROUNDING = 4

#: A product's main part, its small part, and their error.
Product = tuple[Array, Array, Array]


def sums(design: Design, w: Array, r: Array, thorough: Array | bool) -> tuple[Array, ...]:
    """Return the fields of `compensated.Sums`, up to the total."""
    (x, centre), eps = design, epsilon(w)
    along, across = (functools.partial(_product, t, thorough) for t in (False, True))
    sizes, squares, spread = _magnitudes(x, x.values, w, r)
    scores, rows = along(x, w, sizes), across(x, r, spread)

    def centred() -> tuple[Array, ...]:
        (z, stored), total = stored_entries(design), xp.compensated_sum(r, xp.zeros_like(r))
        own = _magnitudes(x, z, w, r)
        far = product(centre, total[0])
        return (
            *_less(scores, xp.compensated_sum(*product(w, centre))),
            own[0] + _absent(along, stored, xp.abs(w * centre)),
            own[1] + _absent(along, stored, centre * centre),
            *_less(rows, (far[0], far[1] + centre * total[1])),
            own[2] + xp.abs(centre) * _absent(across, stored, xp.abs(r)),
        )

    plain = scores[0] + scores[1], scores[2], sizes, squares, rows[0] + rows[1], rows[2], spread
    f, errors, sizes, squares, v, v_error, spread = xp.when(xp.any(centre != 0), centred, plain)
    # The centre's own sums cancel too, so their rounding follows their terms.
    errors = errors + eps * (xp.abs(f) / 2 + _ROUNDING * eps * matmul(xp.abs(w), xp.abs(centre)))
    v_error = v_error + eps * (xp.abs(v) / 2 + _ROUNDING * eps * xp.sum(xp.abs(r)) * xp.abs(centre))
    return f, errors, sizes, xp.sqrt(squares), xp.where(spread == 0, 0, v), v_error, spread


def row_sum(r: Array, x: Sparse) -> Array:
    """Return `Σ rᵢ xᵢ`."""
    main, small, _ = _product(True, True, x, r, xp.zeros(x.width, r.dtype))
    return main + small


def _magnitudes(x: Sparse, values: Array, w: Array, r: Array) -> tuple[Array, Array, Array]:
    """Return `Σⱼ |wⱼzᵢⱼ|`, `Σⱼ zᵢⱼ²` and `Σᵢ |rᵢzᵢⱼ|`, for a z with these values."""
    size = x.with_values(xp.abs(values))
    squares = xp.products(xp.ones_like(w), x.with_values(values * values))
    return xp.products(xp.abs(w), size), squares, xp.row_sum(xp.abs(r), size)


def _less(found: Product, other: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return a difference in one precision, and the error that the product brings to it."""
    return xp.add(*add(found, (-other[0], -other[1]))), found[2]


def _absent(times: Callable[..., Product], stored: Sparse, terms: Array) -> Array:
    """Return the sum of the terms ≥ 0 that each row, or each column, has no entry for."""
    total = xp.compensated_sum(terms, xp.zeros_like(terms))
    surplus, error = _less(times(stored, terms, total[0]), total)
    return xp.where(-surplus > error + _ROUNDING * epsilon(terms) ** 2 * total[0], -surplus, 0)


def _product(transposed: bool, thorough: Array | bool, x: Sparse, v: Array, size: Array) -> Product:
    """Return `x v` or `v x`. `size` bounds the sum of each entry's absolute terms."""
    forms = (functools.partial(form, transposed) for form in (_plain, _compensated))
    return xp.accurately(*forms, thorough, x, size, v)


def _plain(transposed: bool, x: Sparse, size: Array, v: Array) -> Product:
    wide = (xp.row_sum if transposed else xp.products)(v.astype(np.float64), x)
    main = wide.astype(v.dtype)
    error = dot_rounding(wide, len(v)) * size + epsilon(v) ** 2 * xp.abs(main)
    return main, (wide - main.astype(wide.dtype)).astype(v.dtype), error


def _compensated(transposed: bool, x: Sparse, size: Array, v: Array) -> Product:
    source, target = (x.rows, x.columns) if transposed else (x.columns, x.rows)

    def summed(terms: Array) -> Array:
        return xp.segment_sum(terms, target, x.width if transposed else len(x))

    (terms, small), parts = product(x.values, xp.take(v, source)), []
    for _ in range(_EXTRACTIONS):
        # Rump's extraction: adding a large number rounds the terms to a grid where sums are exact.
        large = xp.take(4 * summed(xp.abs(terms)), target)
        coarse = (terms + large) - large
        parts.append(summed(coarse))
        terms = terms - coarse
    terms = terms + small
    error = dot_rounding(v, len(v)) * summed(xp.abs(terms)) + _ROUNDING * epsilon(v) ** 2 * size
    return *add((parts[0], summed(terms)), (parts[1], xp.zeros_like(parts[1]))), error
