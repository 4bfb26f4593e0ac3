"""`make gpu`, rehearsed on the CPU. No test here compares times."""

import json
import multiprocessing
import shutil
import subprocess
import sys
import time
from multiprocessing.context import SpawnProcess

import pytest
import torch
from support.gpu_machine import OLDEST, broken_part, link_packages, troubled_part
from support.paths import ROOT
from support.registry import CACHE_METHODS, QUANTISERS, TOKEN_METHODS

from vlmprune.apps.bench.gpu import __main__ as command
from vlmprune.apps.bench.gpu.graphs import counting_graphs
from vlmprune.apps.bench.gpu.record import PartRecord
from vlmprune.apps.bench.gpu.steps import Rig
from vlmprune.apps.bench.gpu.summary import judge, summary
from vlmprune.apps.bench.gpu.supervisor import run_part

SPAWN = multiprocessing.get_context("spawn")


def statuses(steps):
    return {name: step["status"] for name, step in steps.items()}


@pytest.mark.skipif(not OLDEST.exists(), reason="make test installs transformers 5.17")
def test_a_rehearsal_needs_no_install_and_only_the_usual_packages(tmp_path):
    def python(*words):
        done = subprocess.run(
            [sys.executable, "-S", *words], cwd=checkout, env=bare, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    checkout = tmp_path / "checkout"  # without the metadata that an install leaves in ours
    for name in ("vlmprune", "tests"):
        shutil.copytree(ROOT / name, checkout / name)
    shutil.copy(ROOT / "pyproject.toml", checkout)
    bare, out = link_packages(tmp_path / "site", OLDEST), tmp_path / "gpu.json"
    absent = "av pypdfium2 puremagic pillow_heif lmms_eval bs4 rapidfuzz bitsandbytes"
    assert (
        python("-c", f"import importlib.util as x; print(any(map(x.find_spec, {absent.split()})))")
        == "False\n"
    )
    words = ["-m", "vlmprune.apps.bench.gpu", "--rehearse", "--out", str(out)]
    printed = python(*words, "tests", "first-token", "decoding", "compiled-fastv")
    results = json.loads(out.read_text())
    tests, first, decoding, compiled = (part["steps"] for part in results["parts"].values())
    assert results["version"] == 1 and results["parts"]["tests"]["setup"]["transformers"].startswith("5.17.")
    assert list(statuses(tests).values()).count("done") >= 6
    assert set(first) == {*TOKEN_METHODS, "auto"} and set(decoding) == {*CACHE_METHODS, *QUANTISERS, "stock"}
    for result in (step["result"] for step in first.values()):
        gain, share = (result[x]["first_token"]["median"] for x in ("speed_up", "of_flop_ratio"))
        assert result["flop_ratio"] > 1 and share == pytest.approx(gain / result["flop_ratio"])
    h2o, stock = decoding["h2o"]["result"], decoding["stock"]["result"]
    assert len(h2o["tokens"]) == 8 and h2o["cache_bytes"] < stock["cache_bytes"] / 3
    assert (
        h2o["of_limit"]["median"] == h2o["per_token"]["limit"]["median"] / h2o["per_token"]["own"]["median"]
    )
    passes = compiled["fastv"]["result"]
    counts = [sum(x["graphs"]["compiled"] for x in passes[name]) for name in ("first_pass", "second_pass")]
    assert len(set(passes["tokens"])) == 4 and counts[0] > 0 == counts[1]
    assert "of the FLOP ratio" in printed and "say nothing of a GPU" in printed and "the aim" not in printed
    assert (
        f"decoding: {len(decoding)} done" in python(*words, "decoding")
        and json.loads(out.read_text()) == results
    )


def test_a_page_is_judged_by_the_flops_of_its_encoder_too():
    (result,) = Rig(torch.device("cpu"), is_rehearsal=True).first_token("pixelprune", "qwen3.5")
    gains, shares = result["speed_up"], result["of_flop_ratio"]
    whole, decoder = (gains[x]["median"] / shares[x]["median"] for x in ("first_token", "prefill"))
    assert whole == pytest.approx(result["flop_ratio"]) and whole > decoder > 1


def test_a_part_outlives_failures_stops_at_its_limit_and_resumes(tmp_path, monkeypatch):
    path, stuck, join = tmp_path / "gpu.json", tmp_path / "gpu.stuck", SpawnProcess.join

    def join_until_stuck(process, timeout=None):
        """The limit falls in the endless step, however slow this machine is."""
        while timeout is not None and process.is_alive() and not stuck.exists():
            assert 0 < timeout <= 500
            time.sleep(0.02)
        join(process, timeout and 0)

    monkeypatch.setattr(SpawnProcess, "join", join_until_stuck)
    steps = run_part(SPAWN, path, "part", troubled_part, 500).steps
    assert list(statuses(steps).values()) == ["done", "failed", "done", "failed", "stopped", "waiting"]
    assert steps["first"]["result"] != steps["second"]["result"]
    assert "illegal memory access" in steps["raising"]["error"] and "status 9" in steps["crashing"]["error"]
    assert steps["endless"]["result"] == {"had": 2} and not multiprocessing.active_children()
    stuck.unlink()
    later = run_part(SPAWN, path, "part", troubled_part, 500).steps
    assert later["last"]["status"] == "done" and later["first"] == steps["first"]
    assert later["raising"]["run"] == 2


def test_a_part_that_cannot_start_is_not_tried_for_ever(tmp_path):
    record = run_part(SPAWN, tmp_path / "gpu.json", "part", broken_part, 500)
    assert record.has_failed and "status 7" in record.fields["error"]


def test_the_status_says_what_is_left_and_no_file_is_mixed_or_lost(tmp_path, capsys):
    path = tmp_path / "gpu.json"
    words = ["decoding", "--out", str(path), "--seconds", "0.001"]
    assert command.main(words) == 3 and "resume: decoding" in capsys.readouterr().out
    record = PartRecord(path, "decoding")
    record.fields["setup"]["source"] = "older"
    record.expect(["h2o"])
    assert command.main(words) == 2 and "another source (older" in capsys.readouterr().err
    assert command.main([*words, "--again"]) == 3 and not PartRecord(path, "decoding").steps
    assert command.main(["decodin", *words]) == 2 and "did you mean 'decoding'" in capsys.readouterr().err
    for content, message in (("mine", "not a file of these"), ('{"version": 2, "parts": {}}', "version 2")):
        path.write_text(content)
        assert command.main([*words, "--again"]) == 2 and message in capsys.readouterr().err
        assert path.read_text() == content


def test_figures_are_judged_against_their_aims(tmp_path):
    def verdicts(part, *results):
        record = PartRecord(tmp_path / "gpu.json", part)
        record.check_setup({"rehearsal": False})
        record.steps.update({str(i): {"status": "done", "result": x} for i, x in enumerate(results)})
        judge(record)
        found = [step["meets_aim"] for step in PartRecord(record.path, part).steps.values()]
        assert ["MISSES" in line for line in summary(record)][1:] == [x is False for x in found]
        return found

    def passes(**graphs):
        request = {"per_token": 0.01, "graphs": {"compiled": 0, "recorded": 0, "replayed": 9, **graphs}}
        return {"second_pass": [request], "speed_up": {}}

    shares = [{"median": x, "low": 0.5, "high": 1.0} for x in (0.9, 0.89)]
    rest = {
        "flop_ratio": 2,
        "speed_up": {"first_token": shares[0]},
        "seconds": {"pruned": {"selection": shares[0]}},
    }
    first = [{"of_flop_ratio": {"first_token": x, "prefill": shares[0]}, **rest} for x in shares]
    assert verdicts("first-token", *first) == [True, False]
    decoding = [{"of_limit": x, "per_token": {"own": shares[0]}} for x in (*shares, None)]
    assert verdicts("decoding", *decoding) == [True, False, None]
    compiled = passes(), passes(recorded=1), passes(replayed=0), {"plain": passes()["second_pass"]}
    assert verdicts("compiled-h2o", *compiled) == [True, False, False, None]


def test_a_graph_counts_as_recorded_once_and_only_if_it_runs(monkeypatch):
    class Graph:
        def capture_begin(self, pool=None):
            calls.append(pool)

        def replay(self):
            calls.append("replay")

    calls, empty, step = [], Graph(), Graph()
    monkeypatch.setattr("torch.cuda.CUDAGraph", Graph)
    with counting_graphs() as counts:
        for graph in (empty, step):
            graph.capture_begin(pool=1)
        for _ in range(3):
            step.replay()
    assert counts == {"compiled": 0, "recorded": 1, "replayed": 2} and calls == [1, 1, *["replay"] * 3]
