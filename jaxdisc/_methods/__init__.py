"""The algorithms that work in the result's dtype, one to a file. `_solvers` has the others.

Each module's docstring states its method. These are the places to start:

    driver            runs a batch with the hinge or an L1 penalty
    soft_margin       one problem with the hinge. `nonlinear_cg` takes its steps,
                      `continuation` or `multipliers` reaches a kink, and `working_set`
                      finishes
    proximal_rounds   one problem with an L1 penalty. `proximal_newton` takes its steps
    hard_margin       `separability` and `max_margin`, through `feasibility` and `generation`
    whitening         the coordinates of `fit`
    *_proof           the certificates

A method sees x as a `Design`, which is dense or sparse, and its problem as a `Problem` or a
`Softmax`, which have the same methods. `_runtime/costs.py` sizes samples, cycles and working sets,
and `_runtime/plan.py` sizes blocks and groups.
"""
