"""Each form of the greedy loops, whole and in groups, chooses what the definitions do."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from support import selection_oracle
from support.greedy_cases import (
    GREEDY,
    ONE_FOR_EACH_LOOP,
    ROWS,
    SHORT_ROWS,
    as_tokens,
    awkward_scores,
    evidence,
    orders,
)
from support.paths import ROOT
from support.pretend import Pretend, put

from vlmprune import DivPrune, VLMPruneError, VLMPruneWarning
from vlmprune.methods import METHODS
from vlmprune.methods.selection import select
from vlmprune.methods.tokens import greedy, groups
from vlmprune.methods.tokens.loops import batched, fused, launcher
from vlmprune.methods.tokens.loops.problems import Problems

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is made only for Linux")


@cache
def definition(method, group, tokens):
    given = {name: x.double() for name, x in evidence(tokens).items()}
    whole = getattr(selection_oracle, method)
    gains = selection_oracle.in_groups(method, group, **given) if group else whole(**given)
    return cache(lambda chosen: gains(list(chosen)))


def assert_as_defined(method, group, found, shapes=ROWS):
    for (tokens, count), order in zip(shapes, found, strict=True):
        assert len(set(order)) == count
        for step, token in enumerate(order):
            gains = definition(method, group, tokens)(tuple(order[:step])).clone()
            gains[order[:step]] = -torch.inf
            assert gains[token] >= gains.max() - 1e-5 * gains.max().abs(), (tokens, step)


def assert_as_on_the_host(method, scores):
    few, equal, spoilt = scores
    expected = awkward_scores(method)
    assert few.topk(5).indices.tolist() == expected[0].topk(5).indices.tolist()
    assert equal.isfinite().all() and spoilt.isnan().all() and expected[2].isnan().all()


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    """In a process of its own, as Triton decides on import whether it interprets."""
    path = tmp_path_factory.mktemp("triton") / "results.pt"
    settings = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    subprocess.run(
        [sys.executable, "-m", "support.greedy_cases", path], env=os.environ | settings, check=True
    )
    return torch.load(path)


@pytest.mark.parametrize("method", GREEDY)
class TestEachMethod:
    @pytest.mark.parametrize("group", [None, 20])
    def test_on_the_host(self, method, group):
        assert_as_defined(method, group, orders(method, group))

    def test_groups_in_plain_torch_read_nothing_back(self, method):
        with Pretend() as pretend:
            found = orders(method, 20, place=put)
        assert_as_defined(method, 20, found)
        assert (pretend.counts["waits"], pretend.counts["uploads"]) == (len(ROWS), 0)  # the test's own reads

    def test_awkward_tokens_in_plain_torch(self, method, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(greedy, "host", batched)
            scores = awkward_scores(method)
        assert_as_on_the_host(method, scores)

    def test_groups_that_do_not_fit_together_take_turns(self, method, monkeypatch):
        monkeypatch.setattr(groups, "MOST_NUMBERS", 2 * 20 * 96)
        monkeypatch.setattr(greedy, "MOST_PAIRS", 3 * 20 * 20)
        with Pretend():
            found = orders(method, 20, place=put)
        assert_as_defined(method, 20, found)

    @needs_triton
    @pytest.mark.slow
    def test_in_triton(self, method, interpreted):
        assert_as_defined(method, None, interpreted["whole", method], SHORT_ROWS)

    @pytest.mark.parametrize(("group", "count"), [(2, 3), (2, 22), (5, 1), (22, 12)])
    def test_groups_keep_the_count_exactly(self, method, group, count):
        kept = select(METHODS[method](group=group), as_tokens(count, **evidence(23))).tolist()
        assert len(kept) == count
        gains = selection_oracle.in_groups(method, group, **{k: x.double() for k, x in evidence(23).items()})
        assert kept == selection_oracle.greedy(gains, count, kept)

    def test_a_group_that_holds_the_row_changes_nothing(self, method):
        assert orders(method, 70) == orders(method, None)


@needs_triton
@pytest.mark.parametrize("method", ONE_FOR_EACH_LOOP)
def test_groups_and_awkward_tokens_in_triton(method, interpreted):
    assert_as_defined(method, 4, interpreted["groups", method], SHORT_ROWS[1:])
    assert_as_on_the_host(method, interpreted["awkward", method])


@needs_triton
@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernels_compile_as_they_are_launched(architecture, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    launches, kernels = {}, import_module(launcher.KERNELS)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launcher, "launch", lambda name, _, *x, **named: launches.update({name: (x, named)}))
    for loop in (fused.spread, fused.cover, fused.volume):
        loop(Problems(torch.zeros(1, 2880, 2880), [2880], 1440))
    assert set(launches) == {name for name, x in vars(kernels).items() if isinstance(x, triton.JITFunction)}
    types = {torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64", int: "i32"}
    for name, (arguments, constants) in launches.items():
        kernel = getattr(kernels, name)
        options = {"num_warps": constants.pop("num_warps", 4)}
        kinds = [types[getattr(x, "dtype", type(x))] for x in arguments] + ["constexpr"] * len(constants)
        source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        assert compiled.asm["cubin"] and f"sm_{architecture}" in compiled.asm["ptx"]
        assert "tf32" not in compiled.asm["ptx"]


def test_a_triton_that_cannot_start_is_named_and_left_out(monkeypatch):
    def fail():
        raise RuntimeError("no C compiler")

    runtime = SimpleNamespace(driver=SimpleNamespace(active=SimpleNamespace(get_current_target=fail)))
    monkeypatch.setattr(launcher, "find_spec", lambda _: True)
    monkeypatch.setattr(launcher, "import_module", lambda _: runtime)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7 + device.index, 0))
    runs_on = launcher._runs_on.__wrapped__
    with pytest.warns(VLMPruneWarning, match="no C compiler"):
        assert not runs_on(torch.device("cuda", 1))
    runtime.driver.active.get_current_target = lambda: None
    assert runs_on(torch.device("cuda", 1)) and not runs_on(torch.device("cuda", 0))


def test_equal_frames_share_the_count():
    frames = {name: torch.cat([x] * 4) for name, x in evidence(10).items()}
    assert (select(DivPrune(group=10), as_tokens(14, **frames)) // 10).bincount().tolist() == [4, 4, 3, 3]


def test_the_refusal_of_too_many_tokens_points_to_groups(monkeypatch):
    monkeypatch.setattr(greedy, "MOST_TOKENS", 22)
    with pytest.raises(VLMPruneError, match="not 23: set group=576"):
        select(DivPrune(), as_tokens(5, **evidence(23)))
    assert len(select(DivPrune(group=22), as_tokens(5, **evidence(23)))) == 5


@pytest.mark.parametrize("group", [0, 1, 0.5, "tiles", True])
def test_a_bad_group_is_refused(group):
    with pytest.raises(VLMPruneError, match="group must be a whole number from 2"):
        DivPrune(group=group)


def test_a_subclass_may_score_other_states():
    class Reversed(DivPrune):
        def score(self, tokens):
            return super().score(replace(tokens, hidden=tokens.hidden.flip(0)))

    given = evidence(23)
    expected = select(DivPrune(), as_tokens(5, **given | {"v": given["v"].flip(0)})).tolist()
    assert select(Reversed(), as_tokens(5, **given)).tolist() == expected
    assert select(DivPrune(), as_tokens(5, **given)).tolist() != expected
