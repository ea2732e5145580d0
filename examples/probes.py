"""Find which layers of DistilBERT know that two words were swapped, in which neurons, and erase it.

It needs the extra `probes`, and downloads the model on its first run.

The text is runs of eight words from Python's help, so it varies with the version of Python. A
phrase's features in a layer are the mean over its tokens. Layer 0 is the embeddings, whose mean
hardly depends on the order of the words, so it is a control, as the shuffled labels are. The call
that solves every probe is timed against a loop over scikit-learn.

That a few neurons suffice doesn't show that the model uses them, or that no others would do. Layers
4 and 5 nearly tie, so rounding can change which is studied.

Erasing hides the concept from linear probes only, and provably only on the eraser's own rows. Don't
erase from all rows and then cross-validate: the class means differ oppositely in the training and
the held-out rows, so the probe scores far below chance. On the eraser's rows the best w is only
rounding, so `solve` may end `STALLED` there and warn.

For your own activations, `study(layers, y, rng)` takes any `[layers, n, d]` NumPy array and bool
labels. It takes chance to be 0.5 and deals rows to folds in turn, so balance the classes, mix their
order and drop duplicates.
"""

import argparse
import importlib.util
import re
import time
from collections import Counter
from pydoc_data.topics import topics

import jax
import joblib
import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import LogisticRegression

import jaxdisc as jd
from jaxdisc import plot

MODEL = "distilbert/distilbert-base-uncased"
PHRASES, FOLDS, SHUFFLES, CHANCE, PROBE_C = 1000, 5, 19, 0.5, 1.0
# The eraser is fitted to these shares of a fold's training rows.
SHARES = np.array([1 / 8, 1 / 4, 1 / 2, 3 / 4, 1])
# Neurons suffice if they keep this share of the dense probe's lead over chance.
SPARSE_CS, ENOUGH = np.geomspace(0.005, 0.2, 12), 0.8
# A softmax tells apart so many first words, at each of these values of C.
WORDS, SOFTMAX_CS = 5, np.array([0.1, 1, 10, 100])


def phrases(rng):
    """Return runs of eight words from Python's help, and whether the middle two were swapped."""
    text = " ".join(" ".join(topics.values()).lower().split())
    runs = [run.split() for run in re.findall(r"(?<= )(?:[a-z]+ ){8}", text)]
    # The help repeats itself. One phrase for each middle pair leaves no copy to reach another fold.
    distinct = {frozenset(run[3:5]): run for run in runs if run[3] != run[4]}
    words = rng.permutation(list(distinct.values()))[:PHRASES]
    swapped = np.arange(len(words)) % 2 == 1
    words[swapped, 3:5] = words[swapped][:, [4, 3]]
    return [" ".join(row) for row in words], swapped


def activations(texts):
    """Return `[layers, n, d]` means over each text's tokens. Layer 0 is the embeddings."""
    if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
        raise ImportError("this example needs a model: install jaxdisc with the extra 'probes'")
    import torch
    from transformers import AutoModel, AutoTokenizer, logging

    logging.set_verbosity_error()  # or it reports that the model's word-prediction head is unused
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    means = []
    with torch.inference_mode():
        for start in range(0, len(texts), 16):
            batch = tokenizer(texts[start : start + 16], padding=True, return_tensors="pt")
            states = torch.stack(model(**batch, output_hidden_states=True).hidden_states)
            mask = batch["attention_mask"][..., None]
            means.append((states * mask).sum(2) / mask.sum(1))
    return torch.cat(means, dim=1).numpy()


@jax.jit
def probe(layers, labels, train):
    """Solve `[layers, labelings, folds]` problems. Labelings and folds share their layer's x."""
    return jax.vmap(lambda x: jd.solve(x, labels[:, None], C=PROBE_C, where=train))(layers)


def probe_with_sklearn(layers, labels, train):
    """Return the planes of the same problems, and the seconds that a loop on every core takes."""

    def fit_fold(x, labels):
        # PROBE_C is the default, and scikit-learn 1.10 deprecates passing C.
        fits = [LogisticRegression(solver="newton-cg", tol=3e-5).fit(x, y) for y in labels]
        return [np.append(fit.coef_, fit.intercept_) for fit in fits]

    jobs = [joblib.delayed(fit_fold)(x[rows], labels[:, rows]) for x in layers for rows in train]
    with joblib.Parallel(n_jobs=-1) as parallel:
        parallel(jobs[: joblib.cpu_count()])  # starts the workers
        start = time.perf_counter()
        planes = np.float32(parallel(jobs))
        seconds = time.perf_counter() - start
    planes = planes.reshape(len(layers), len(train), len(labels), -1).swapaxes(1, 2)
    return jd.from_augmented(planes), seconds


def compare(layers, labels, train):
    """Print the time and error of each library, and return their `[layers, labelings]` accuracy."""
    start = time.perf_counter()
    compiled = probe.lower(layers, labels, train).compile()
    ready = time.perf_counter()
    result = jax.block_until_ready(compiled(layers, labels, train))
    runs = {"jaxdisc": (result.plane, time.perf_counter() - ready)}
    jd.raise_for_status(result)
    runs["scikit-learn"] = probe_with_sklearn(layers, labels, train)

    @jax.jit
    @jax.vmap
    def score(plane, x):
        value = jd.objective(plane, x, labels[:, None], C=PROBE_C, where=train)
        return value, jd.accuracy(plane, x, labels[:, None], where=~train).mean(axis=-1)

    print(f"{result.status.size} probes. jaxdisc first compiled for {ready - start:.1f} s.")
    accuracies = []
    for name, (plane, seconds) in runs.items():
        value, accuracy = score(plane, layers)
        error = np.max(value / (result.objective - result.gap) - 1)
        print(f"  {name:12} {seconds:5.1f} s, every objective within {error:.1e} of its optimum")
        accuracies.append(np.asarray(accuracy))
    return accuracies


def audit(x, y, seen, unseen):
    """Return the AUC of a probe on the rows `seen` that trained it, and of probes among `unseen`.

    Each half of the unseen rows trains a probe, and the other half scores it.
    """
    first = np.cumsum(unseen) <= unseen.sum() // 2
    halves = unseen & first, unseen & ~first
    planes = jd.solve(x, y, C=PROBE_C, where=np.stack([seen, *halves])).plane
    own, *others = np.asarray(jd.auc(planes, x, y, where=np.stack([seen, *halves[::-1]])))
    return own, np.mean(others)


def erasure(x, y, train):
    """Return one fold's table, with a row for x itself and one for each size of eraser.

    It holds the number of the eraser's rows, the two AUCs of `audit`, and the mean squared change
    of the eraser's rows and of the held-out rows, as a share of the variance.
    """
    table = [(0, *audit(x, y, train, ~train), 0, 0)]
    for share in SHARES:
        seen = train & (np.cumsum(train) <= share * train.sum())
        erased = jd.erase(jd.eraser(x, y, where=seen), x)
        change = np.sum(np.square(erased - x), axis=1) / x.var(axis=0).sum()
        scores = audit(erased, y, seen, ~train)
        table.append((seen.sum(), *scores, change[seen].mean(), change[~train].mean()))
    return np.array(table)


def sparse_probes(x, y, train):
    """Return an L1 probe of all rows for each C, and the held-out accuracy of the folds' probes."""
    # The penalty should not favour a neuron for its scale.
    spread = x.std(axis=0)
    x = (x - x.mean(axis=0)) / np.where(spread > 0, spread, 1)
    folds = jd.solve(x, y, C=SPARSE_CS[:, None], l1_ratio=1.0, where=train)
    accuracy = jd.accuracy(folds.plane, x, y, where=~train).mean(axis=-1)
    # A fold has fewer rows, so this C weighs the mean loss against the penalty as the folds' does.
    return jd.solve(x, y, C=SPARSE_CS * train.mean(), l1_ratio=1.0).plane, np.asarray(accuracy)


def name_neurons(w, accuracy, dense):
    """Print the size and accuracy of each sparse probe, and the neurons of the first to suffice."""
    counts, goal = np.count_nonzero(w, axis=1), CHANCE + ENOUGH * (dense - CHANCE)
    for C, count, value in zip(SPARSE_CS, counts, accuracy, strict=True):
        print(f"{C:7.4f} {count:8} {value:9.3f}")
    if (enough := (accuracy >= goal) & (counts > 0)).any():
        k = enough.argmax()
        neurons = np.argsort(-np.abs(w[k]))[: counts[k]]
        print(f"{counts[k]} neurons reach {accuracy[k]:.3f}, the strongest first:", *neurons)
    else:
        print(f"No sparse probe reaches {goal:.3f}.")


def first_words(texts):
    """Return the commonest first words, and each text's place among them, or -1."""
    first = [text.split()[0] for text in texts]
    common = [word for word, _ in Counter(first).most_common(WORDS)]
    return common, np.array([common.index(word) if word in common else -1 for word in first])


def many_classes(layers, classes):
    """Return each layer's held-out accuracy and log loss, at the C of least loss.

    A row of class -1 is left out.
    """
    fold = np.cumsum(classes >= 0) % FOLDS == np.arange(FOLDS)[:, None]
    train, test, table = ~fold & (classes >= 0), fold & (classes >= 0), []
    for x in layers:
        planes = jd.solve_softmax(x, classes, C=SOFTMAX_CS[:, None], where=train).plane
        accuracy = jd.class_accuracy(planes, x, classes, where=test).mean(axis=-1)
        loss = jd.softmax_loss(planes, x, classes, where=test).mean(axis=-1)
        table.append((accuracy[loss.argmin()], loss.min()))
    return np.array(table)


def draw(accuracy, best, sparse, erased):
    """Return a figure of the probes by layer, of the sparse probes, and of the erasure."""
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.2), layout="constrained")
    layer, controls = np.arange(len(accuracy)), accuracy[:, 1:]
    left.plot(layer, accuracy[:, 0], "o-", label="true labels")
    band = controls.min(axis=1), controls.max(axis=1)
    left.fill_between(layer, *band, color="0.85", label=f"range of {SHUFFLES} shuffles")
    left.set(title="Were two words swapped?", xlabel="layer", ylabel="held-out accuracy")
    names = [f"neuron {j}" for j in range(sparse.w.shape[1])]
    plot.path(sparse, SPARSE_CS, feature_names=names, ax=middle)
    middle.set(title=f"Sparse probes of layer {best}")
    rows, own, unseen = erased.T[:3]
    right.plot(rows, unseen, "o-", label="on other rows")
    right.plot(rows, own, "s-", label="on the eraser's rows")
    right.set(title=f"Erasing that from layer {best}", ylabel="AUC of a new probe")
    right.set(xlabel="rows that fit the eraser")
    right.legend(loc="upper right")
    for ax in (left, right):
        ax.axhline(CHANCE, color="black", linestyle="--", linewidth=1, label="chance")
    left.legend(loc="center right")
    return figure


def study(layers, y, rng):
    """Probe `[layers, n, d]` activations for y, find it in the best layer, erase it, and draw."""
    train = np.arange(len(y)) % FOLDS != np.arange(FOLDS)[:, None]
    labels = np.stack([y, *(rng.permutation(y) for _ in range(SHUFFLES))])
    accuracy, theirs = compare(layers, labels, train)
    print("\nlayer  accuracy  scikit-learn  shuffled: mean  highest  chance")
    for layer, (true, *controls) in enumerate(accuracy):
        print(f"{layer:5} {true:9.3f} {theirs[layer, 0]:13.3f}", end=" ")
        print(f"{np.mean(controls):15.3f} {max(controls):8.3f} {CHANCE:7.3f}")

    best = accuracy[:, 0].argmax()
    sparse, held_out = sparse_probes(layers[best], y, train)
    print(f"\nSparse probes of layer {best}\n      C  neurons  accuracy")
    name_neurons(np.asarray(sparse.w), held_out, accuracy[best, 0])

    erased = np.mean([erasure(layers[best], y, rows) for rows in train], axis=0)
    print(f"\nErasing from layer {best}")
    print("  rows  AUC: on them  on others  change: of them  of others")
    for row in erased:
        print("{:6.0f} {:13.3f} {:10.3f} {:16.3f} {:10.3f}".format(*row))
    return draw(accuracy, best, sparse, erased)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", default="probes.png", help="where to save the figure")
    path = parser.parse_args().figure
    rng = np.random.default_rng(0)
    texts, swapped = phrases(rng)
    print(f"{len(texts)} phrases, such as {texts[0]!r} and, swapped, {texts[1]!r}")
    layers = activations(texts)
    study(layers, swapped, rng).savefig(path)

    words, classes = first_words(texts)
    print(f"\nWhich of {', '.join(words)} comes first, in {np.sum(classes >= 0)} phrases?")
    print("layer  accuracy  log loss")
    for layer, (accuracy, loss) in enumerate(many_classes(layers, classes)):
        print(f"{layer:5} {accuracy:9.3f} {loss:9.3f}")
    print(f"\nDrew {path}")
