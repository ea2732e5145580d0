"""Tell which package of Python's standard library a docstring is from, by its words.

The features are sparse, and stay so. Needs the extra `sklearn`.
"""

import ast
import sysconfig
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

import jaxdisc as jd

PACKAGES = ["asyncio", "email", "importlib", "logging", "unittest"]


def docstrings(package):
    """Yield the docstrings of a package's classes and functions, without importing it."""
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                yield ast.get_docstring(node)


labelled = {text: k for k, package in enumerate(PACKAGES) for text in docstrings(package)}
texts, labels = np.array(list(labelled), object), np.array(list(labelled.values()))
train = np.random.default_rng(0).random(len(texts)) < 0.8

words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, stop_words="english").fit(texts[train])
x = words.transform(texts)
print(f"{x.shape[0]} docstrings, {x.shape[1]} features, {x.nnz} nonzeros")

# One problem for each package against the rest. The mask holds rows out without copying x.
result = jd.solve(x, labels == np.arange(len(PACKAGES))[:, None], C=30.0, where=train)
print(*{jd.Status(status).name for status in result.status.tolist()})

guesses = np.argmax(np.asarray(jd.decision(result.plane, x)), axis=0)
print(f"held-out accuracy {np.mean((guesses == labels)[~train]):.3f}")
for package, w in zip(PACKAGES, np.asarray(result.plane.w), strict=True):
    print(f"{package}: {', '.join(words.get_feature_names_out()[np.argsort(-w)[:6]])}")

new = "Decode the header of a MIME message."
scores = np.asarray(jd.decision(result.plane, words.transform([new])))
print(f"{new} -> {PACKAGES[scores.argmax()]}")
