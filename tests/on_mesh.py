"""Run by `test_mesh.py`: shard problems over 8 simulated devices, and pickle what happened."""

import functools
import math
import pickle
import re
import sys
import traceback

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxdisc as jd
from jaxdisc._runtime.backend import xp
from jaxdisc._runtime.programs import bounded_jit

from helpers import coins, f32, normal, overlapping, separable

PLANES = jd.Hyperplane(normal(5, 8, 6), normal(6, 8))
X, Y = overlapping(4000, 6)
CLASSES = Y + (X[:, 0] > 1)
APART = separable(4000, 6)
CS = f32(np.logspace(-3, 0, 8))
MASKS = coins(1, 2, 4000, p=0.8)

SGD = optax.sgd(0.5)
# These rows are never allocated. A sweep cuts them into more than 5000 blocks.
MANY_ROWS = 1_600_000_008
COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def evaluate(x, y, planes=PLANES):
    search = jd.search(SGD)
    return {
        "margin": jd.margin(planes, x, y),
        "loss": jd.margin_loss(planes, x, y),
        "accuracy": jd.accuracy(planes, x, y),
        "robust": jd.accuracy(planes, x, y, radius=0.1, ord=1),
        "nearest": jd.nearest(planes, x, 3),
        "classes": jd.classify(planes, x),
        "distances": jd.signed_distance(planes, x),
        "stepped": search.step(search.init(planes), x, y)[0].plane,
    }


def rank(x, y, planes=PLANES):
    return jd.auc(planes, x, y)


def fit(x, y, C=0.1):
    return jd.fit(x, y, C=C)


def solve(x, y, C=0.1):
    return jd.solve(x, y, C=C)


def softmax(x, y):
    return jd.solve_softmax(x, y, n_classes=3)


def closed_forms(x, y):
    return jd.mean_difference(x, y), jd.fisher(x, y), jd.erase(jd.eraser(x, y), x)


def many_classes(x, y):
    analysis = jd.lda(x, y, n_classes=3)
    measures = jd.class_accuracy, jd.softmax_loss, jd.class_margin
    return (
        analysis,
        jd.probabilities(analysis.plane, x),
        [f(analysis.plane, x, y) for f in measures],
    )


def regression(x, y):
    rows = {"offset": x[:, 0], "sample_weight": abs(x[:, 1])}
    plane = jd.solve(x, y, penalty_factor=[0, 1, 0, 2, 3, 4], **rows).plane
    scores = [f(plane, x, y, sample_weight=rows["sample_weight"]) for f in (jd.accuracy, jd.auc)]
    return plane, jd.standard_errors(plane, x, y, **rows), scores


def gradient(x, y, loss=jd.losses.logistic):
    def value(x):
        result = jd.solve(x, y, loss=loss, C=0.1)
        return result.plane.w.sum() + result.plane.b, result

    return jax.grad(value, has_aux=True)(x)


svm_gradient = functools.partial(gradient, loss=jd.losses.hinge)


def sharded(kind, tree):
    mesh = jax.make_mesh((8,), ("i",), axis_types=(getattr(AxisType, kind),))
    sharding = NamedSharding(mesh, PartitionSpec("i"))
    if isinstance(tree, int):
        return [jax.ShapeDtypeStruct(s, "f4", sharding=sharding) for s in [(tree, 6), (tree,)]]
    return jax.device_put(tree, sharding)


def traffic(kind, function, rows=MANY_ROWS):
    """Return how many values cross devices. A loop over blocks counts every trip."""
    return crossing(jax.jit(function).lower(*sharded(kind, rows)).compile().as_text())


def crossing(program):
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S))

    @functools.cache
    def values(name):
        total = 0
        for line in bodies[name].splitlines():
            for result in COLLECTIVE.findall(line):
                shapes = re.findall(r"\[([\d,]*)\]", result)
                total += sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            called = [other for other in re.findall(r"%([\w.-]+)", line) if other in bodies]
            total += (int(trips[1]) if trips else 1) * sum(map(values, called))
        return total

    return values(re.search(r"^ENTRY %(\S+)", program, re.M)[1])


def by_rows(kind, function, data=(X, Y)):
    return function(*sharded(kind, data))


def by_problem(kind, function, batch=CS):
    """Return the result, and how many problems of it each device holds."""
    result = function(X, Y, sharded(kind, batch))
    leaf = result["margin"] if isinstance(result, dict) else jax.tree.leaves(result)[0]
    return result, len(leaf.addressable_shards[0].data)


def on_two_axes():
    """Shard rows and problems. Return the result, and how much of the witness a device holds."""
    mesh = jax.make_mesh((4, 2), ("rows", "problems"))
    x, y = jax.device_put(APART, NamedSharding(mesh, PartitionSpec("rows")))
    where = jax.device_put(MASKS, NamedSharding(mesh, PartitionSpec("problems", "rows")))
    result = jd.max_margin(x, y, where=where)
    return result, result.witness.addressable_shards[0].data.shape


def mapped(x, y, Cs):
    return jax.vmap(lambda C: solve(x, y, C))(Cs)


def devices_seen():
    """Return how many devices each kind of call is sized for."""
    count = bounded_jit()(lambda x: xp.device_count() + 0 * x[0])
    x, mesh = np.zeros(8, np.float32), jax.make_mesh((8,), ("i",), axis_types=(AxisType.Auto,))
    rows = PartitionSpec("i")
    with jd.plan_for("cpu"):
        promised = jax.jit(count)(x)
    return {
        "host": count(x),
        "one device": count(jax.device_put(x, jax.devices()[3])),
        "vmap": jax.vmap(count)(x[None])[0],
        "plan_for": promised,
        "shard_map": jax.jit(
            jax.shard_map(lambda x: count(x)[None], mesh=mesh, in_specs=rows, out_specs=rows)
        )(x)[0],
        "sharded": count(sharded("Auto", x)),
        "sharded under jit": jax.jit(count)(sharded("Auto", x)),
        "in_shardings": jax.jit(count, in_shardings=NamedSharding(mesh, rows))(x),
    }


CASES = {
    "devices seen": (devices_seen,),
    "evaluate alone": (evaluate, X, Y),
    "evaluate rows Explicit": (by_rows, "Explicit", evaluate),
    "evaluate rows Auto": (by_rows, "Auto", evaluate),
    "evaluate problems Explicit": (by_problem, "Explicit", evaluate, PLANES),
    "evaluate problems Auto": (by_problem, "Auto", evaluate, PLANES),
    "evaluate traffic": (traffic, "Auto", evaluate),
    "auc rows": (by_rows, "Explicit", rank),
    "auc problems": (by_problem, "Explicit", rank, PLANES),
    "closed forms rows": (by_rows, "Explicit", closed_forms),
    "classes rows": (by_rows, "Explicit", many_classes, (X, CLASSES)),
    "regression rows": (by_rows, "Explicit", regression),
    "fit rows": (by_rows, "Explicit", fit),
    "hinge rows": (by_rows, "Auto", jax.jit(svm_gradient)),
    "max_margin on two axes": (on_two_axes,),
    "fit traffic": (traffic, "Auto", fit),
    "max_margin traffic": (traffic, "Auto", jd.max_margin),
    "solve and gradient traffic": (traffic, "Explicit", svm_gradient),
    "logistic rows": (by_rows, "Explicit", jax.jit(gradient)),
    "logistic and gradient traffic": (traffic, "Explicit", gradient),
    "softmax rows": (by_rows, "Explicit", softmax, (X, CLASSES)),
    "softmax traffic": (traffic, "Auto", softmax, 400_000_008),
    "fit problems": (by_problem, "Auto", fit),
    "solve problems": (by_problem, "Explicit", solve),
    "vmap problems": (by_problem, "Explicit", mapped),
}

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_disable_most_optimizations", True)
    results = {}
    for name, (case, *arguments) in CASES.items():
        try:
            results[name] = jax.device_get(case(*arguments))
        except Exception:
            results[name] = RuntimeError(traceback.format_exc())
    with open(sys.argv[1], "wb") as file:
        pickle.dump(results, file)
