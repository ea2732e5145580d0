"""The certified solvers. They decide in float64.

`driver` runs a batch of `solve`, and `margin` one of `max_margin` or `separability`. Read these
first, since every model uses them:

    job, problem     what a call asks for, and its objective as `Binary` or `Softmax`
    route            which methods it takes
    method           what a method must do, and the rounds in which it is run
    certificate      the duality gap, and the distance to the optimal w, of the plane as
                     `rounding` returns it, with b at the midpoint of any optimal `intervals`
    design           the forms in which x is multiplied, and `row_space` for wide x
    preconditioners  the forms of the inverse Hessian, and `stages` for which suits a size

Then each model has its method:

    smooth losses    `smooth`, on `newton`, `line_search` and `curves`
    C = inf          `existence`, `recession` and `rank`
    L1 penalty       `proximal_newton`, on `lasso` and `quadratic`
    a regression     `offsets`, and for unpenalised features `covariates`, on `free_columns`
    hinge            `support`, on `working_set`, `interior_point`, `kkt` and `crossover`;
                     and `multipliers`, which needs no factorisation
    separability     `verdict`, in the coordinates of `units`, with its `witness`
    largest margin   the verdict, and then the hinge's method with the certificate of `bounds`
    derivatives      `derivatives` and `sensitivity`, by the implicit function theorem
    standard errors  `information`

A plane is θ = (w, c), where c is the score at the design's centre, and z is a centred row with a 1
for c. e is what the loss takes: each row's margin less the loss's kink, or a softmax's scores. α
holds the multipliers, and v = Σαyz. A problem is *level* if its optimal w is 0. The steps work in
the dtype that they are given, and what float32 leaves, float64 finishes.

A hinge's row is *free* if 0 < α < cost. A feature is *free* if it has no penalty, or in an active
set if it may be nonzero. *Places* are indices within each shard, as in `_runtime.shards`.
"""
