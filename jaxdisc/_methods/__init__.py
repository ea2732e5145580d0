"""The algorithms, one to a file.

Each module's docstring states its method. These are the places to start:

    driver            runs a batch of `solve` or `solve_softmax`
    soft_margin       one problem with an L2 penalty. `nonlinear_cg` takes its steps,
                      `continuation` or `multipliers` reaches a kink, and `working_set`
                      finishes the hinge
    proximal_rounds   one problem with an L1 penalty. `proximal_newton` takes its steps
    existence         with no penalty, whether there is an optimum
    hard_margin       `separability` and `max_margin`, through `feasibility` and `generation`
    whitening         the coordinates of `fit`
    *_proof           the certificates

A method sees x as a `Design`, which is dense or sparse, and its problem as a `Problem` or a
`Softmax`, which have the same methods. `_runtime/costs.py` sizes samples, cycles and working sets,
and `_runtime/plan.py` sizes blocks and groups.
"""
