"""Which methods a job takes: some in float32 if it is large, and always a last one in float64.

    smooth loss  `Newton`, or `Unpenalised` if C = inf
    L1 penalty   `ProximalNewton`
    hinge        `Multipliers` narrows down the rows of tall x, and `SupportPoints` solves on them.
                 With no room for a Hessian, `Multipliers` goes all the way.
    factors      with a `penalty_factor`, only `Newton` or `ProximalNewton` in float64, and within
                 `Covariates` if some factors may be 0

Only shapes and options decide, so a compiled program holds no method that it can't reach.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxdisc import losses
from jaxdisc._runtime import costs, plan
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.costs import Size
from jaxdisc._runtime.numerics import positive_or_one
from jaxdisc._solvers import stages
from jaxdisc._solvers.covariates import Covariates, Damped
from jaxdisc._solvers.design import Shrunk
from jaxdisc._solvers.existence import Unpenalised
from jaxdisc._solvers.job import Batch, Job
from jaxdisc._solvers.method import Method
from jaxdisc._solvers.multipliers import Multipliers
from jaxdisc._solvers.preconditioners import Eigenbasis
from jaxdisc._solvers.proximal_newton import ProximalNewton
from jaxdisc._solvers.row_space import RoughSpan
from jaxdisc._solvers.smooth import Newton
from jaxdisc._solvers.support import SupportPoints, Views


class Given(NamedTuple):
    """A batch of so many `problems` on x, of which the program solves so many `copies`.

    Attributes:
        used: Flags the rows that some problem keeps, or is None for all.
    """

    job: Job
    x: Any
    used: Array | None
    design: Any
    centre: Array
    batch: Batch
    problems: int
    copies: int


class Quick(NamedTuple):
    """The methods in float32 and their design, which has `width` columns besides the intercept's.

    Attributes:
        coordinates: What can `lift` the design's planes to those of x and `project` them, or None.
        settles: Whether their plane is worth a certificate, or only a start for the last method.
    """

    methods: tuple[Newton, ...]
    design: Any
    width: int
    coordinates: RoughSpan | Shrunk | None = None
    eigenbasis: Eigenbasis | None = None
    settles: bool = True


class Route(NamedTuple):
    """The last method, those before it, and the `views` of x that the last one needs."""

    final: Method
    quick: Quick | None = None
    views: Views | None = None


def choose(given: Given) -> Route:
    size = given.job.size(given.x)
    if given.batch.factor is not None:
        return _factor_route(given, size)
    if given.batch.l1_ratio is not None:
        return _l1_route(given, size)
    return _smooth_route(given, size) if given.job.loss.smooth else _hinge_route(given, size)


def _in_span(size: Size, span: Any) -> Size:
    """Return the size of the rows in the coordinates of their span, if there is one."""
    return size if span is None else size._replace(d=size.n)


def _smooth_route(given: Given, size: Size) -> Route:
    job, count = given.job, given.problems
    last = stages.final_stage(size, job.penalised, kinked=job.loss.softness is not None)
    if not job.penalised:
        return Route(Unpenalised(last))
    quadratic = job.loss is losses.squared
    # One step solves a quadratic, so on a CPU no number of small x makes up for a second stage.
    copies = 1 if quadratic and not xp.current_plan().accelerated else given.copies
    if stages.is_small(size, count * copies):
        return Route(Newton(last))
    span = None
    if stages.takes_row_space(size, count):
        span = RoughSpan.of(given.x, given.centre, float(job.fit_intercept))
    narrow = given.design.narrowed() if span is None else span.design
    size = _in_span(size, span)
    quick = stages.quick_stages(size, count, quadratic)
    eigenbasis = _eigenbasis(quick[0], narrow, given.batch)
    return Route(Newton(last), Quick(tuple(map(Newton, quick)), narrow, size.d, span, eigenbasis))


def _l1_route(given: Given, size: Size) -> Route:
    eps = float(np.finfo(given.job.dtype).eps)
    final = ProximalNewton.of(size, eps, quick=False)
    if stages.is_small(size, given.problems * given.copies):
        return Route(final)
    first = ProximalNewton.of(size, eps, quick=True)
    return Route(final, Quick((first,), given.design.narrowed(), size.d))


def _factor_route(given: Given, size: Size) -> Route:
    job = given.job
    stage = stages.final_stage(size, penalised=True, kinked=job.loss.softness is not None)
    last = Damped(stage) if job.free else Newton(stage)
    if given.batch.l1_ratio is not None:
        last = ProximalNewton.of(size, float(np.finfo(job.dtype).eps), quick=False)
    if not job.free:
        return Route(last)
    alone = stages.final_stage(Size(size.n, job.free, None, True), penalised=False)
    lanes = min(last.lanes, alone.lanes, plan.group_size(8 * size.n * job.free))
    return Route(Covariates(last, Unpenalised(alone), job.free, lanes))


def _hinge_route(given: Given, size: Size) -> Route:
    small = stages.has_few_rows(size, given.problems * given.copies)
    quick = stages.quick_stages(size, given.problems, quadratic=False)

    def first(narrow: Any, rows: int | None, settles: bool) -> Quick:
        narrow = given.design.narrowed() if narrow is None else narrow
        shrunk = None if rows is None else Shrunk.of(narrow, given.x, given.used, given.centre)
        design = narrow if shrunk is None else shrunk
        methods = tuple(Multipliers(stage, rows) for stage in quick)
        eigenbasis = _eigenbasis(quick[0], design, given.batch)
        return Quick(methods, design, size.d, shrunk, eigenbasis, settles)

    if not stages.has_room(size):
        last = Multipliers(stages.final_stage(size, penalised=True, kinked=True))
        return Route(last, None if small else first(None, None, settles=True))

    rows = size.n if small else costs.working_rows(size)
    views = Views.of(*given[:5], spanned=True, priced=rows < size.n)
    lanes = plan.dense_lanes(_in_span(size, views.span), rows)
    final = SupportPoints(rows if rows < size.n else None, lanes)
    if not small and not quick[0].factored:
        # Steps with no Hessian may spare us a costly one. A derivative needs it in any case.
        return Route(final, first(views.narrow, None, settles=not given.job.polished), views)
    # A third of a working set is left for the rows that screening misjudges.
    screening = first(views.narrow, 2 * rows // 3, settles=False) if rows < size.n else None
    return Route(final, screening, views)


def _eigenbasis(stage: stages.Stage, narrow: Any, batch: Batch) -> Eigenbasis | None:
    """Return the Hessian that the batch starts with, if it has one in common."""
    if not stage.shared:
        return None
    weight = batch.weight / positive_or_one(xp.max(batch.weight, axis=-1))[..., None]
    weight = xp.max(weight.reshape(-1, weight.shape[-1]), axis=0)
    return Eigenbasis.of(narrow, weight.astype(xp.float32))
