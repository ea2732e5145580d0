"""Sphinx settings. Build with `sphinx-build -W docs build/docs`."""

import enum
import importlib
import re
from pathlib import Path

from sphinx.util import logging

project = "jaxdisc"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project

myst_heading_anchors = 3
# Docstrings mark code as Markdown does.
default_role = "code"
# Most arguments are `ArrayLike`, which says less than the shapes in the docstrings.
autodoc_typehints = "none"
napoleon_attr_annotations = False
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
napoleon_use_ivar = True
# Without this, `coef_` loses its underscore.
strip_signature_backslash = True
toc_object_entries_show_parents = "hide"

PUBLIC_MODULES = ["jaxdisc", "jaxdisc.losses", "jaxdisc.sklearn", "jaxdisc.plot"]
README = Path(__file__).parent.parent / "README.md"


def front_page(app, name, source):
    """Make the README the front page, and its table of pages the navigation.

    A page that the table leaves out is in no toctree, which fails a strict build.
    """
    if name == "index":
        app.env.note_dependency(README)
        text = README.read_text("utf-8")
        pages = re.findall(r"^\| \[.+?\]\(docs/([\w-]+)\.md\) \|", text, re.MULTILINE)
        # The README's links start one folder up. Files outside this one become downloads.
        text = re.sub(r"\]\((?!\w+:|#)", "](path:../", text).replace("](path:../docs/", "](")
        source[0] = "\n".join([text, "```{toctree}", ":hidden:", "", *pages, "```"])


METHODS = "fit, decision_function, predict, predict_proba, predict_log_proba, transform, score"


def directive(name):
    """Return the autodoc directive of a name in the reference's tables."""
    module, _, own = f"jaxdisc.{name}".rpartition(".")
    value = getattr(importlib.import_module(module), own)
    if not isinstance(value, type):
        data = module == "jaxdisc.losses"
        return (
            f".. autodata:: {module}.{own}\n   :no-value:"
            if data
            else f".. autofunction:: {module}.{own}"
        )
    members = [m for m in ["separable", *METHODS.split(", ")] if hasattr(value, m)]
    kind = "autoexception" if issubclass(value, Exception) else "autoclass"
    signature = "()" * issubclass(value, enum.Enum)
    return f".. {kind}:: {module}.{own}{signature}" + f"\n   :members: {', '.join(members)}" * bool(
        members
    )


def reference(app, name, source):
    """Follow each table of the reference with the docstrings of its names, and of their module."""

    def expanded(table):
        names = re.findall(r"^\| `([\w.]+)` \|", table[0], re.MULTILINE)
        modules = {name.rpartition(".")[0] for name in names} - {""}
        lines = [*(f".. automodule:: jaxdisc.{m}" for m in modules), *map(directive, names)]
        return "\n".join([table[0], "```{eval-rst}", *lines, "```", ""])

    if name == "api":
        source[0] = re.sub(r"(?:^\|.*\n)+", expanded, source[0], flags=re.MULTILINE)


def check_coverage(app, env):
    """Warn of each public name that the reference leaves out, which fails a strict build."""
    for module in PUBLIC_MODULES:
        for name in importlib.import_module(module).__all__:
            if f"{module}.{name}" not in env.domains.python_domain.objects:
                logging.getLogger(__name__).warning(f"{module}.{name} is missing", location="api")


def setup(app):
    app.connect("source-read", front_page)
    app.connect("source-read", reference)
    app.connect("env-check-consistency", check_coverage)
