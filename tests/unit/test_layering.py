"""No two modules import each other, and the engine knows no method or family."""

import ast
import re
from graphlib import CycleError, TopologicalSorter

import pytest
from support.paths import ROOT

from vlmprune.methods import METHODS


def import_graph(package):
    """By module: the package's modules that it names in an import."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }

    def named(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        assert not node.level, "imports are absolute"
        return [x if (x := f"{node.module}.{alias.name}") in paths else node.module for alias in node.names]

    return {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for name in named(node)
            if name.partition(".")[0] in (package.name, "transformers")
        }
        for module, path in paths.items()
    }


GRAPH = import_graph(ROOT / "vlmprune")


def imports_of(part):
    found = [(module, name) for module, names in GRAPH.items() if within(module, part) for name in names]
    assert found, f"there is no {part}"
    return found


def within(module, *parts):
    return any(f"{module}.".startswith(f"{part}.") for part in parts)


def test_there_is_no_import_cycle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) >= len(GRAPH)


def test_a_cycle_behind_type_checking_in_a_subfolder_would_be_seen(tmp_path):
    (tmp_path / "package" / "deep").mkdir(parents=True)
    (tmp_path / "package" / "a.py").write_text("from package.deep import b\n")
    (tmp_path / "package" / "deep" / "b.py").write_text("if TYPE_CHECKING:\n    from package.a import A\n")
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(tmp_path / "package")).prepare()


def source_of(*folders):
    return " ".join(
        x.read_text().lower() for name in folders for x in (ROOT / "vlmprune" / name).rglob("*.py")
    )


def test_the_engine_names_no_method():
    everyday_words = {"window", "random", "grid", "tiles", "auto", "scope", "exact"}
    assert set(re.findall("[a-z0-9]+", source_of("engine"))) & set(METHODS) <= everyday_words
    homes = {"vlmprune.methods", *(method.__module__ for method in METHODS.values())}
    assert not [pair for pair in imports_of("vlmprune.engine") if pair[1] in homes]


def test_the_engine_and_the_methods_name_no_family():
    assert not re.findall("llava|qwen|gemma|internvl|idefics|smolvlm|mistral", source_of("engine", "methods"))
