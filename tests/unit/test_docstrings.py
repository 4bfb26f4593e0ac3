"""Every public name has a docstring that documents exactly its real arguments."""

import re
from dataclasses import fields
from inspect import Parameter, cleandoc, isfunction, signature

import pytest

import vlmprune
from vlmprune import TokenMethod, register_method
from vlmprune.evaluate import evaluate_model
from vlmprune.methods import METHODS, Method
from vlmprune.methods.docstrings import entries
from vlmprune.models import BUILT_IN
from vlmprune.report import DraftReport, EncoderReport, ImageReport, RowReport

PUBLIC = [*(getattr(vlmprune, name) for name in vlmprune.__all__), evaluate_model]
# The other members of these classes are private, although their names have no underscore.
MEMBERS = {
    vlmprune.TokenMethod: "score merge_dropped cuts passing scoring_queries",
    vlmprune.ImageTokens: "question_attention project final_norm",
    vlmprune.CacheMethod: "score observation_window rescore",
    vlmprune.Entries: "newest",
    vlmprune.Family: "pictures videos view",
    vlmprune.Report: "to_dict",
    vlmprune.Inspection: "to_dict attention_map plot_image_share plot_hit_rate",
}
FUNCTIONS = [
    *filter(isfunction, PUBLIC),
    *(getattr(owner, name) for owner, names in MEMBERS.items() for name in names.split()),
]
CONSTRUCTED = [*(x for x in PUBLIC if isinstance(x, type) and issubclass(x, Method)), vlmprune.Tile]
REPORTS = [vlmprune.Report, RowReport, ImageReport, EncoderReport, DraftReport, vlmprune.Inspection]


def each(name, objects):
    return pytest.mark.parametrize(name, objects, ids=lambda x: x.__qualname__)


def arguments(function):
    stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
    parameters = signature(function).parameters.values()
    return [stars.get(x.kind, "") + x.name for x in parameters if x.name != "self"]


def test_every_method_in_the_registry_is_public():
    assert {x for x in METHODS.values() if x.is_builtin} <= set(CONSTRUCTED)


@each("public", dict.fromkeys([*PUBLIC, *FUNCTIONS, *REPORTS, *BUILT_IN]))
def test_a_docstring_starts_with_a_line_that_stands_alone(public):
    summary, *rest = cleandoc(public.__doc__).splitlines()
    assert summary[0].isupper() and summary.endswith(".") and not any(rest[:1])


@each("public", [*FUNCTIONS, *CONSTRUCTED])
def test_exactly_the_real_arguments_are_documented(public):
    documented = entries(public.__doc__)
    assert list(documented) == arguments(public)
    assert all(text.endswith(".") for text in documented.values())


@each("function", FUNCTIONS)
def test_a_function_says_what_it_returns(function):
    assert re.search(r"(?m)^(Returns|Yields):\n +\S", cleandoc(function.__doc__))


@each("method", METHODS.values())
def test_a_method_has_a_summary_of_one_sentence_and_explains_a_default_of_none(method):
    assert ". " not in method.summary()
    unset = [name for name, value in method().options().items() if value is None]
    assert all(re.search("`None`|instead of", method.option_help()[name]) for name in unset)


@each("report", REPORTS)
def test_exactly_the_attributes_of_a_report_are_documented(report):
    properties = {name for name, x in vars(report).items() if isinstance(x, property)}
    real = {x.name for x in fields(report) if not x.name.startswith("_")} | properties
    assert set(entries(report.__doc__, "Attributes")) == real


@each("owner", MEMBERS)
def test_documented_attributes_exist(owner):
    documented = set(entries(owner.__doc__, "Attributes"))
    assert documented and documented <= {*dir(owner), *owner.__annotations__}


def test_a_method_of_your_own_describes_its_options_in_its_docstring():
    @register_method
    class Mine(TokenMethod):
        """Keep the first tokens.

        Args:
            weight (float): One line,
                and: another.
            k: Its own meaning.
        """

        weight: float = 0.5

        def score(self, tokens):
            return -tokens.image

    described = Mine.option_help()
    assert (described["weight"], described["k"]) == ("One line, and: another.", "Its own meaning.")
    assert described["keep"] == TokenMethod.option_help()["keep"]
