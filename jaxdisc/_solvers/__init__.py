"""The solver of the smooth losses and the softmax. It decides in float64.

Start with `driver`, which runs a batch, and read on in this order:

    problem          the objective, as `Binary` or `Softmax`
    newton           the steps, with `line_search`
    certificate      the duality gap, and the distance to the optimal w, of the plane as
                     `rounding` returns it, with b amid its `intervals`
    design           the forms in which x is multiplied
    preconditioners  the forms of the inverse Hessian
    stages           which of those forms suit a size
    existence        with no penalty, the rank of x and whether there is an optimum
    derivatives      the implicit function theorem

A plane is θ = (w, c), where c is the score at the design's centre. e is what the loss takes: each
row's margin less the loss's kink, or a softmax's scores. A problem is *level* if its optimal w is
0. The steps work in the dtype that they are given, and what float32 leaves, float64 finishes.
"""
