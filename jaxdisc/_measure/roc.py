"""The area under the ROC curve."""

from jax import Array
from jax.lax import PrecisionLike

from jaxdisc._measure.plane_groups import each_plane, in_groups
from jaxdisc._measure.rows import Rows, fault_status, row_faults
from jaxdisc._measure.scores import rescaled
from jaxdisc._plane import Hyperplane
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.numerics import HIGHEST, poison
from jaxdisc._runtime.plan import group_size
from jaxdisc._runtime.tangents import without_derivative

# Ranking a plane's scores holds about this many values a row.
_RANKING_VALUES = 6
# Planes are ranked in groups whose scores take this part of the room of x.
_PART_OF_X = 16


def roc_area(
    plane: Hyperplane, x: Array, rows: Rows, precision: PrecisionLike
) -> tuple[Array, Array]:
    """Return the area under the ROC curve of a plane of floats, and the labels' status.

    It is the Mann-Whitney statistic: the share of pairs in which the positive row scores higher.
    """
    n = x.shape[0]
    fitting = xp.current_plan().block // (_RANKING_VALUES * n), x.size // (_PART_OF_X * n)
    # If the rows are sharded, each device gathers the scores of every device's group.
    most = max(min(max(fitting), group_size(_RANKING_VALUES * n)) // xp.device_count(), 1)

    def area(x: Array, plane: Hyperplane, rows: Rows, _: int) -> Array:
        # b changes no order, but adding it could round scores into ties. Equal rows must tie.
        w = rescaled(plane)[0].w
        f = (
            xp.products_in_order(w, x)
            if precision in (HIGHEST, "highest")
            else xp.products(w, x, precision)
        )
        kept = xp.ones(n, bool) if rows.kept is None else rows.kept
        positive = rows.signs(f.dtype) > 0
        classes = kept & positive, kept & ~positive
        if rows.weight is None:
            higher, tied, lower = xp.compare_pairs(f, *classes)
        else:
            higher, tied, lower = _weigh_pairs(f, rows.weight, *classes).astype(f.dtype)
        undefined = xp.any(xp.isnan(f) & kept) | xp.any(~xp.isfinite(plane.w)) | xp.isnan(plane.b)
        return poison((higher + tied / 2) / (higher + tied + lower), undefined)

    weight = rows.weight
    plane, x, rows = xp.stop_gradient((plane, x, rows))
    status = in_groups(lambda rows, _: fault_status(row_faults(rows)), rows, most, xp.map_axes)
    found = poison(each_plane(area, plane, x, rows, most, xp.map_in_threads), status != 0)
    if weight is not None and xp.has_derivatives:  # Its derivative in the weights is not 0.
        probe = xp.sum(xp.where(xp.isfinite(weight), weight, 0).astype(found.dtype))
        probe = xp.straight_through(xp.zeros_like(probe), probe)
        found = found + without_derivative(probe, xp.bool_(True))
    return found, status


def _weigh_pairs(f: Array, weight: Array, *classes: Array) -> Array:
    """Return `compare_pairs` as shares, where a pair counts by the product of its weights."""
    f, weight = xp.where(xp.isnan(f), 0, f), weight.astype(xp.widest_float())
    first, second = (xp.where(flags, weight, 0) for flags in classes)
    first, second = (a / xp.sum(a) for a in (first / xp.max(first), second / xp.max(second)))
    order = xp.argsort(f)
    ordered, first, second = (xp.take(a, order) for a in (f, first, second))
    mass = xp.concatenate([xp.zeros(1, second.dtype), xp.cumsum(second)])
    below = xp.take(mass, len(f) - xp.count_up_to(-ordered[::-1], -ordered))
    up_to = xp.take(mass, xp.count_up_to(ordered, ordered))
    return xp.stack([xp.vdot(first, a) for a in (below, up_to - below, mass[-1] - up_to)])
