"""Compile for an H100 without one, and print what each program reserves and what a step launches.

A program may reserve 2 GiB plus three times its inputs and outputs. The exit status is 1 if any
reserves more. This needs `pip install "jax[cuda13-local]" nvidia-cuda-nvcc`, and no GPU.
"""

import argparse
import functools
import re
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import sparse, topologies

import jaxdisc as jd
from benchmarks.timing import print_table

GIB = 2**30
ALLOWED_GIB, ALLOWED_COPIES = 2, 3
OPTIONS = {
    # These halve the time of compiling, and leave the kernels and their buffers as they are.
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    # A device times Triton's products against cuBLAS's, which reserve more and compile far faster.
    "xla_gpu_enable_triton_gemm": False,
    # Choosing that sort needs a device.
    "xla_gpu_enable_cub_radix_sort": False,
}
# The loops whose turn is a step, by the scopes that `xp.while_loop` names after their bodies.
STEP = re.compile(r'op_name="[^"]*descend\.advance\)*/while"')
KERNEL = re.compile(r" (?:fusion|custom-call|copy|sort)\(")


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def dense(function, n, d, *batch):
    """Return a function of x and labels, and its arguments."""
    return function, array(n, d), array(*batch, n, dtype=bool)


def on_sparse(function, n, d, nonzeros, *batch):
    def run(values, indices, *rest):
        return function(sparse.BCOO((values, indices), shape=(n, d)), *rest)

    return run, array(nonzeros), array(nonzeros, 2, dtype=np.int32), array(*batch, n, dtype=bool)


def own_x(function, count, n, d):
    return jax.vmap(function), array(count, n, d), array(count, n, dtype=bool)


def on_folds(function):
    return lambda x, where: function(x, where[0], where=where)


def mapped(function):
    return jax.vmap(function, (None, 0))


def with_planes(measure, count, job, *shape):
    """Return a job that gives `measure` so many planes."""
    function, *arguments = job(lambda x, y, planes: measure(planes, x, y), *shape)
    return function, *arguments, (array(count, shape[1]), array(count))


def softmax(classes):
    return lambda x, y: jd.solve_softmax(x, y.astype(np.int32), n_classes=classes)


def loss_gradient(planes, x, y):
    return jax.grad(lambda planes: jd.margin_loss(planes, x, y).sum())(planes)


def solve_gradient(x, y):
    return jax.grad(lambda x: jd.solve(x, y).plane.b.sum())(x)


hinge = functools.partial(jd.solve, loss=jd.losses.hinge)
lasso = functools.partial(jd.solve, l1_ratio=1.0)
each_margin = jax.vmap(jd.margin, (0, None, None))
TALL, WIDE, SMALL, TEXT = (10**6, 1000), (1000, 10**6), (4096, 196), (100_000, 200_000, 10**7)
JOBS = {
    "margin, tall, 4096 planes": with_planes(jd.margin, 4096, dense, *TALL),
    "margin, tall, vmap over 4096 planes": with_planes(each_margin, 4096, dense, *TALL),
    "margin_loss gradient, tall, 4096 planes": with_planes(loss_gradient, 4096, dense, *TALL),
    "accuracy, wide, 512 planes": with_planes(jd.accuracy, 512, dense, *WIDE),
    "margin, sparse, 512 planes": with_planes(jd.margin, 512, on_sparse, *TEXT),
    "classify, tall, 4096 planes": with_planes(
        lambda p, x, _: jd.classify(p, x), 4096, dense, *TALL
    ),
    "nearest 100, tall, 4096 planes": with_planes(
        lambda p, x, _: jd.nearest(p, x, 100), 4096, dense, *TALL
    ),
    "auc, tall, 4096 planes": with_planes(jd.auc, 4096, dense, *TALL),
    "logistic, tall": dense(jd.solve, *TALL),
    "logistic, wide": dense(jd.solve, *WIDE),
    "logistic, sparse, 64 labelings": on_sparse(jd.solve, *TEXT, 64),
    "logistic, small, 4096 labelings": dense(jd.solve, *SMALL, 4096),
    "logistic, small, vmap over 20,000 labelings": dense(mapped(jd.solve), *SMALL, 20_000),
    "logistic, small, vmap over 1024 x": own_x(jd.solve, 1024, *SMALL),
    "logistic gradient, small, 4096 labelings": dense(solve_gradient, *SMALL, 4096),
    "hinge, tall": dense(hinge, *TALL),
    "hinge, 11,000 × 11,000": dense(hinge, 11_000, 11_000),
    "hinge, 100,000 × 300, 256 labelings": dense(hinge, 100_000, 300, 256),
    "hinge, sparse, 64 labelings": on_sparse(hinge, *TEXT, 64),
    "L1, 100,000 × 300, 256 labelings": dense(lasso, 100_000, 300, 256),
    "L1, sparse, 64 labelings": on_sparse(lasso, *TEXT, 64),
    "softmax, small, 10 classes, 1024 labelings": dense(softmax(10), *SMALL, 1024),
    "softmax, 100,000 × 300, 400 classes": dense(softmax(400), 100_000, 300),
    "separability, 100 × 100,000, 512 labelings": dense(jd.separability, 100, 100_000, 512),
    "separability, 100,000 × 300, 64 folds": dense(on_folds(jd.separability), 100_000, 300, 64),
    "max_margin, wide": dense(jd.max_margin, *WIDE),
    "max_margin, small, 4096 labelings": dense(jd.max_margin, *SMALL, 4096),
    "fit, tall": dense(jd.fit, *TALL),
    "fit, wide": dense(jd.fit, *WIDE),
    "fit, sparse, 64 labelings": on_sparse(jd.fit, *TEXT, 64),
    "fit, 100,000 × 300, 256 labelings": dense(jd.fit, 100_000, 300, 256),
    "fit, 100,000 × 300, vmap over 256 labelings": dense(mapped(jd.fit), 100_000, 300, 256),
}


@functools.cache
def h100():
    """Return a sharding on a device that can be compiled for, and not run."""
    config = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


def compiled(function, *arguments):
    arguments = jax.tree.map(lambda a: a.update(sharding=h100()), arguments)
    with jd.plan_for("cuda"):
        return jax.jit(function).lower(*arguments).compile(OPTIONS)


def step_counts(program):
    """Return the kernels and the waits for the host in the longest kind of step, if there is one.

    The host decides each branch, and each turn of a loop whose length isn't known. Such a loop
    within a step counts as one turn, and a branch as all of its sides.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S))

    def counts(line):
        if not re.search(r" (?:while|conditional|call)\(", line):
            return np.array([bool(KERNEL.search(line)), 0])
        called = [name for name in re.findall(r"%([\w.-]+)", line) if name in bodies]
        inside = sum(counts(inner) for name in called for inner in bodies[name].splitlines())
        if trips := re.search(r'known_trip_count":\{"n":"(\d+)"', line):
            return int(trips[1]) * inside
        return inside + [0, " call(" not in line]

    loops = (line for line in program.splitlines() if " while(" in line and STEP.search(line))
    return max((tuple(counts(line)) for line in loops), default=("", ""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="only the rows whose names contain one of these")
    parts = parser.parse_args().rows
    if unknown := [part for part in parts if not any(part in name for name in JOBS)]:
        parser.error(f"no row's name contains {unknown[0]!r}")
    jax.config.update("jax_platforms", "cpu")
    table, over = [], []
    for name, job in JOBS.items():
        if parts and not any(part in name for part in parts):
            continue
        program = compiled(*job)
        memory = program.memory_analysis()
        given = (memory.argument_size_in_bytes + memory.output_size_in_bytes) / GIB
        reserved, allowed = memory.temp_size_in_bytes / GIB, ALLOWED_GIB + ALLOWED_COPIES * given
        sizes = (f"{size:.2f}" for size in (given, reserved, allowed))
        table.append([name, *sizes, *step_counts(program.as_text())])
        print(*table[-1], file=sys.stderr, flush=True)
        over += [name] * (reserved > allowed)
    print(f"Compiled for an H100 with JAX {jax.__version__}, and not run. Sizes are in GiB.\n")
    header = "Job", "Inputs and outputs", "Reserved", "Allowed", "Kernels a step", "Waits a step"
    print_table(header, table)
    sys.exit(f"Over the limit: {'; '.join(over)}" if over else 0)


if __name__ == "__main__":
    main()
