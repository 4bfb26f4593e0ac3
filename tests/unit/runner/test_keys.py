"""The keys of stored answers stay as they are, and change when the answers would."""

from dataclasses import dataclass

import pytest

from vlmprune import methods
from vlmprune.measure.keys import plan_key, plan_text
from vlmprune.measure.migration import old_plan_key
from vlmprune.methods import METHODS
from vlmprune.plan.plan import Plan, plan_for_call

# What 0.1.0 printed for each method. A key leaves out the defaults, so they must never change.
RELEASED = """
Ink(photo_tiles=0.0, blank=0.35)
Tiles(photo_tiles=0.0)
ToMe(patches=0.7)
Novel(k=0, keep=0.5, positions='original')
FastV(k=3, keep=0.5, positions='original', r=None, query='last')
DivPrune(k=0, keep=0.5, positions='original')
SCOPE(k=0, keep=0.5, positions='original', saliency='encoder')
MMTok(k=0, keep=0.5, positions='original', text_temperature=0.02)
CDPruner(k=0, keep=0.5, positions='original', relevance='similar')
PyramidDrop(k=None, keep=0.125, positions='original')
Feather(k=None, keep=None, positions='original')
EVS(k=0, keep=0.5, positions='original')
Random(k=0, keep=0.5, positions='original', seed=0)
Grid(k=0, keep=0.5, positions='original')
LookM(budget=0.2, decode='bounded', schedule='flat', recent=0.5, merge='pivotal')
H2O(budget=0.2, decode='bounded', schedule='flat', recent=0.5, pooling='none', kernel=5)
SnapKV(budget=0.2, decode='bounded', schedule='flat', window=32, pooling='avg', kernel=5)
Window(budget=0.2, decode='bounded', schedule='flat', sinks=4, positions='original')
Focus(budget=0.2, decode='bounded', schedule='middle')
""".strip().splitlines()


def plan_keys(plan):
    return [plan_key(plan), *filter(None, [old_plan_key(plan)])]


@pytest.mark.parametrize("released", RELEASED)
def test_a_method_keeps_its_defaults_and_finds_its_first_key(released):
    name = released.partition("(")[0].lower()
    stages = {"tokens": None, "cache": None, "vision": None, METHODS[name].stage: released}
    first = "Plan(tokens={tokens}, cache={cache}, vision={vision}, auto=None)".format(**stages)
    assert plan_keys(plan_for_call(name)) == [[[name, 1, {}]], first]


def test_a_key_holds_the_options_that_were_changed_however_they_were_written():
    spellings = [{"r": 0.75, "budget": 64}, {"keep": "25%", "k": 3, "budget": 64, "recent": 0.5}]
    for options in spellings:
        plan = plan_for_call({"method": "fastv+h2o", **options})
        assert plan_text(plan) == "fastv(keep=0.25)+h2o(budget=64)"
        assert plan_key(plan) == [["fastv", 1, {"keep": 0.25}], ["h2o", 1, {"budget": 64}]]


def test_a_new_option_orphans_nothing_until_it_is_used():
    @dataclass(frozen=True, kw_only=True)
    class FastV(methods.FastV):
        __module__ = methods.FastV.__module__  # as in a later release
        sharpen: bool = False

    before = plan_keys(Plan(tokens=methods.FastV(k=2)))
    assert plan_keys(Plan(tokens=FastV(k=2))) == before
    assert not [key for key in plan_keys(Plan(tokens=FastV(k=2, sharpen=True))) if key in before]


def test_a_new_revision_reuses_nothing(monkeypatch):
    plan = plan_for_call("tome+fastv")
    before = plan_keys(plan)
    monkeypatch.setattr(methods.ToMe, "revision", 2)
    assert not [key for key in plan_keys(plan) if key in before]
