"""What a sweep's table and plot show. It is all worked out from results.json, as any release wrote it."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from vlmprune.apps.evaluate.sweep.controls import Results, Row
from vlmprune.errors import OptionError, suggestion


@dataclass(frozen=True)
class View:
    """The user's choices. An empty one stands for the default."""

    rows: Sequence[str] = ()
    columns: Sequence[str] = ()
    panels: Sequence[str] = ()


WHOLE = View()


class Budget(NamedTuple):
    sizes: tuple[float, ...] = ()  # a plan of several methods may have several
    is_layer_average: bool = False

    def __str__(self) -> str:
        return " + ".join(map(str, self.sizes)) + " on average" * self.is_layer_average


def budget_of(arm: Row) -> Budget:
    """The share or count that was asked for. It is empty for a size of another kind, such as an effort."""
    if arm["role"] != "method":
        return Budget()
    if "budget" in arm:
        return Budget((arm["budget"],))
    # A method that cuts at several layers is known by its average, as in the label "SparseVLM 192".
    label = re.search(r" ([1-9]\d+)$", arm["name"])
    if label and abs(arm["image_tokens_layer_average"] / int(label[1]) - 1) < 0.05:
        return Budget((int(label[1]),))
    found = re.findall(r"\b(keep|budget|patches|tokens)=([\d.]+)(?![^,) ])", arm["plan"] or arm["name"])
    sizes = dict.fromkeys(float(x) if "." in x else int(x) for _, x in found)
    return Budget(tuple(sizes), any(option == "tokens" for option, _ in found))


def groups_of(results: Results, view: View) -> list[list[Row]]:
    """The unpruned model, the chosen methods from the largest budget down, and then any chosen controls."""
    unpruned, *arms = results["arms"]
    if view.rows:
        names = {x["name"]: [x["series"], x["series"].partition("(")[0], str(budget_of(x))] for x in arms}
        controls = {x["name"]: ["controls"] for x in arms if x["role"] == "control"}
        wanted = chosen("row", view.rows, {unpruned["name"]: [], **names, **controls}, last=controls)
        arms = [arm for name in wanted for arm in arms if arm["name"] == name]
    else:
        published = {row["arm"] for row in results["config"].get("published", ())}
        arms = [arm for arm in arms if arm["role"] == "method" or arm["name"] in published]
    by_budget: dict[Budget, list[Row]] = {}
    for arm in arms:
        if arm["role"] == "method":
            by_budget.setdefault(budget_of(arm), []).append(arm)
    methods = [by_budget[budget] for budget in sorted(by_budget, reverse=True)]
    return [x for x in ([unpruned], *methods, [arm for arm in arms if arm["role"] == "control"]) if x]


def chosen(
    kind: str, words: Iterable[str], names: Mapping[str, Collection[str]], last: Collection[str] = ()
) -> list[str]:
    """The keys of `names` that the words ask for, in the words' order. Each key maps to its other names.

    A word is a name, a pattern with `*`, or several of these with commas between them. A pattern
    chooses the keys in `last` only if it matches no other.
    """

    def matching(word: str) -> list[str]:
        exact = [key for key, others in names.items() if word and word in (key, *others)]
        alike = [key for key in names if fnmatchcase(key.lower(), word.lower())]
        return exact or [key for key in alike if key not in last] or alike

    found = []
    for word in words:
        for part in [word] if matching(word) else word.split(","):
            if not (keys := matching(part.strip())):
                known = [x for key, others in names.items() for x in (key, *others) if x]
                raise OptionError(f"there is no {kind} {part!r}; {suggestion(part, known)}")
            found += keys
    return list(dict.fromkeys(found))


def model_name(model: str) -> str:
    """A Hub name as it is, or else the name of the model's folder."""
    path = os.path.expanduser(model)
    is_folder = os.path.isabs(path) or path.startswith(".") or os.path.isdir(path)
    return os.path.basename(os.path.abspath(path)) if is_folder else model


def model_of(results: Results) -> str:
    """Earlier releases stored only the config's path to the model."""
    return str(results["environment"].get("model") or model_name(results["config"]["model"]))
