"""Watch gradient descent on the logistic loss drift to the plane of largest margin γ*.

On separable data ‖w‖ grows as log(t) / γ*, and the margin's shortfall falls only as 1 / log t.
Steps of length ½ / √t along the normalised gradient make it fall about as 1 / √t.

For both, the shortfall tends to K / (γ* ‖w‖), where K = log max p − Σ pᵢ log pᵢ and p is the
witness of `max_margin`. They differ in how fast ‖w‖ grows: as log(t) / γ*, or as √t. After a
million steps log t is only 14, so the plain shortfall times log t is still twice its limit K, and
falling.
"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxdisc as jd


def separable(n, d, rng):
    """Return Gaussian points, pushed 0.1 away from a plane through the origin, and their sides."""
    x = rng.normal(size=(n, d))
    y = x[:, 0] > 0
    x[:, 0] += np.where(y, 0.1, -0.1)
    return x, y


def optimizers(x):
    """Return gradient descent at the inverse of the loss's largest curvature, and its rival."""
    curvature = np.linalg.norm(x, 2) ** 2 / (4 * len(x))
    length = optax.sgd(lambda t: 0.5 / (t + 1.0) ** 0.5)
    normalised = optax.chain(optax.normalize_by_update_norm(eps=0), length)
    return {"plain": optax.sgd(1 / curvature), "normalised": normalised}


def descend(optimizer, x, y, times):
    """Return the margin and ‖w‖ after each of `times` steps from w = 0."""
    search = jd.search(optimizer, fit_intercept=False)

    def advance(state, steps):
        state = jax.lax.fori_loop(0, steps, lambda _, state: search.step(state, x, y)[0], state)
        return state, state.plane

    start = search.init((np.zeros(x.shape[1]), 0.0))
    _, planes = jax.lax.scan(advance, start, np.diff(times, prepend=0))
    return np.asarray(jd.margin(planes, x, y)), np.linalg.norm(planes.w, axis=1)


@jax.enable_x64(True)  # The gradient shrinks like exp(−margin · ‖w‖), far below float32's range.
def main(figure, n=50, d=5, decades=6):
    x, y = separable(n, d, np.random.default_rng(0))
    best = jd.max_margin(x, y, fit_intercept=False)
    jd.raise_for_status(best)
    largest = float(best.upper)
    print(f"{jd.Verdict(best.verdict).name}, with γ* between {best.lower:.8f} and {largest:.8f}")

    times = np.unique(np.logspace(0, decades, 10 * decades + 1).round().astype(int))
    runs = {name: descend(optimizer, x, y, times) for name, optimizer in optimizers(x).items()}
    shortfall = {name: 1 - margin / largest for name, (margin, _) in runs.items()}
    plain, normalised, norm = shortfall["plain"], shortfall["normalised"], runs["plain"][1]
    print("\nShortfall, 1 − margin / γ*\n  steps t     plain  × log t   normalised     × √t")
    for k in np.searchsorted(times, 10 ** np.arange(1, decades + 1)):
        t = times[k]
        print(f"{t:9} {plain[k]:9.4f} {plain[k] * np.log(t):8.3f}", end="")
        print(f" {normalised[k]:12.2e} {normalised[k] * np.sqrt(t):8.3f}")

    # The support points' shares of the gradient tend to the witness p, so their functional margins
    # differ as −log p does. The least is then K below their mean under p, which is γ* ‖w‖.
    p = np.asarray(best.witness)[np.asarray(best.witness) > 0]
    K = np.log(p.max()) - p @ np.log(p)
    t, late = times[-1], times >= times[-1] / 10
    growth, decay = np.polyfit(np.log(times[late]), np.c_[norm, np.log(normalised)][late], 1)[0]
    print(f"\n{'At the end':46} measured   limit")
    for name, measured, limit in [
        ("plain: slope of ‖w‖ in log t", growth, 1 / largest),
        ("plain: shortfall × log t", plain[-1] * np.log(t), K),
        ("normalised: slope of log shortfall in log t", decay, -0.5),
        ("normalised: shortfall × √t", normalised[-1] * np.sqrt(t), K / largest),
    ]:
        print(f"  {name:44} {measured:8.3f} {limit:7.3f}")

    fig, ax = plt.subplots(figsize=(5.5, 3.6), layout="constrained")
    ax.loglog(times, plain, color="#0072B2", label="gradient descent")
    ax.loglog(times, normalised, "--", color="#D55E00", label="normalised gradient descent")
    t = times[times >= 100]
    for curve, rate, name in (plain, 1 / np.log(t), "1 / log t"), (normalised, t**-0.5, "1 / √t"):
        guide = 2 * curve[-1] * rate / rate[-1]
        ax.loglog(t, guide, ":", color="grey")
        ax.annotate(f"∝ {name}", (t[-12], 1.15 * guide[-12]), color="grey")
    ax.set(xlabel="steps t", ylabel="shortfall, 1 − margin / γ*")
    ax.legend(loc="lower left")
    fig.savefig(figure)
    plt.close(fig)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="implicit_bias.png", help="where to save the figure")
    main(parser.parse_args().figure)
