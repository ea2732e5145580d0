"""The data of the solver benchmarks, all float32."""

import argparse
import functools
import gzip
import os
from pathlib import Path

import numpy as np

SHIRT = ARTIFACT = 6
WORDNET = Path(os.environ.get("WNSEARCHDIR", "/usr/share/wordnet"))
FILES = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"
SOURCE = (
    f"a folder with Fashion-MNIST's {' and '.join(FILES)}; `apt install dataset-fashion-mnist` "
    "puts them in /usr/share/datasets/fashion-mnist, and the repository "
    "zalandoresearch/fashion-mnist has them under data/fashion"
)


def parser(description, parts=()):
    """Return a parser of the arguments that the benchmarks share. `--only` picks among `parts`."""

    def folder(name):
        if not all((Path(name) / file).is_file() for file in FILES):
            raise argparse.ArgumentTypeError(f"{name} is not {SOURCE}")
        return Path(name)

    def divisor(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    result = argparse.ArgumentParser(description=description)
    result.add_argument("folder", type=folder, help=SOURCE)
    result.add_argument(
        "--shrink", type=divisor, default=1, metavar="K", help="divide sizes by K, for a trial run"
    )
    if parts:
        result.add_argument("--only", nargs="+", choices=parts, default=parts, help="run these")
    return result


@functools.cache
def fashion(folder, n):
    """Return the first n images as `[n, 784]` pixels / 255, and their classes."""
    with gzip.open(folder / FILES[0]) as images, gzip.open(folder / FILES[1]) as classes:
        pixels = np.frombuffer(images.read(16 + 784 * n), np.uint8, offset=16)
        labels = np.frombuffer(classes.read(8 + n), np.uint8, offset=8)
    return pixels.reshape(n, 784) / np.float32(255), labels


def pooled(folder, n):
    """Return the first n images, pooled 2×2 to 196 features, and their classes."""
    x, classes = fashion(folder, n)
    return x.reshape(n, 14, 2, 14, 2).mean((2, 4)).reshape(n, 196), classes


@functools.cache
def relu_features(folder, n, d):
    """Return d random ReLU features of the first n images, and their classes."""
    x, classes = fashion(folder, n)
    mixing = np.random.default_rng(0).standard_normal((784, d), dtype=np.float32) / 8
    return np.maximum((x - x.mean(axis=0)) @ mixing, 0), classes


@functools.cache
def wordnet(shrink):
    """Return TF-IDF of the words and word pairs in WordNet's glosses, and their 45 classes."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    files = [WORDNET / f"data.{part}" for part in ("noun", "verb", "adj", "adv")]
    if not all(file.is_file() for file in files):
        raise SystemExit(f"{WORDNET} lacks WordNet; install wordnet-base, or set WNSEARCHDIR")
    lines = [line for file in files for line in file.read_text().splitlines() if line[0] != " "]
    lines = lines[::shrink]
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), min_df=2, dtype=np.float32)
    x = vectorizer.fit_transform(line.partition("|")[2] for line in lines)
    return x, np.unique([int(line.split()[1]) for line in lines], return_inverse=True)[1]


def splits(classes, count):
    """Return `[count, n]` labels that split the ten classes in two. After 511 they repeat."""
    codes = np.resize(np.random.default_rng(0).permutation(511) + 1, count)
    return (codes[:, None] >> classes.astype(int)) & 1 == 1


def gaussian(*shape, noise=0.5):
    """Return Gaussian `[..., n, d]` points, labelled by a unit plane plus Gaussian noise."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, dtype=np.float32)
    w = rng.standard_normal((*shape[:-2], shape[-1], 1), dtype=np.float32)
    scores = (x @ w)[..., 0] / np.linalg.norm(w, axis=-2)
    return x, scores + noise * rng.standard_normal(shape[:-1]) > 0


def random_labels(*shape):
    """Return Gaussian `[..., n, d]` points with labels from a fair coin."""
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape, dtype=np.float32), rng.random(shape[:-1]) < 0.5


def unscaled(n):
    """Return data like spambase: 54 sparse frequencies and 3 counts that reach thousands."""
    rng = np.random.default_rng(0)
    y = rng.random(n) < 0.4
    lean = np.where(y, 0.5, -0.5)[:, None]
    present = rng.logistic(size=(n, 54)) + lean * rng.normal(size=54) > rng.uniform(0, 3, 54)
    frequencies = present * rng.lognormal(rng.uniform(-2, 0, 54), 1, (n, 54))
    counts = 1 + rng.lognormal(np.array([0.5, 2.7, 4.5]) + 0.8 * lean, 1.4)
    return np.hstack([frequencies, counts]).astype(np.float32), y
