"""`make gpu`, rehearsed on the CPU. No test here compares times."""

import json
import shutil
import subprocess
import venv

import pytest
import torch
from support.gpu_machine import OLDEST, link_packages
from support.paths import ROOT
from support.registry import CACHE_METHODS, QUANTISERS, TOKEN_METHODS

from benchmarks import gpu
from benchmarks.cuda_graphs import counting_graphs
from benchmarks.gpu_measurements import Measurements
from benchmarks.gpu_summary import summary
from vlmprune import VLMPruneError

SETUP = {"rehearsal": False, "source": "new"}


pytestmark = pytest.mark.slow


def statuses(steps):
    return {name: step["status"] for name, step in steps.items()}


@pytest.mark.skipif(not OLDEST.exists(), reason="make test-all installs transformers 5.17")
def test_a_rehearsal_needs_no_install_and_only_the_usual_packages(tmp_path):
    def python(*words):
        done = subprocess.run(
            [tmp_path / "empty/bin/python", *words], cwd=checkout, env=bare, text=True, capture_output=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    checkout = tmp_path / "checkout"  # without the metadata that an install leaves in ours
    for name in ("vlmprune", "benchmarks", "tests"):
        shutil.copytree(ROOT / name, checkout / name)
    shutil.copy(ROOT / "pyproject.toml", checkout)
    bare, out = link_packages(tmp_path / "site", OLDEST), tmp_path / "gpu"
    # The script starts sys.executable for each part, so that must not see our site-packages either.
    venv.create(tmp_path / "empty", symlinks=True)
    absent = "av pypdfium2 puremagic pillow_heif lmms_eval bs4 rapidfuzz bitsandbytes"
    assert (
        python("-c", f"import importlib.util as x; print(any(map(x.find_spec, {absent.split()})))")
        == "False\n"
    )
    words = ["-m", "benchmarks.gpu", "--rehearse", "--out", str(out)]
    parts = "tests", "first-token", "decoding", "compiled-fastv"
    printed = python(*words, *parts)
    results = {part: json.loads((out / f"{part}.json").read_text()) for part in parts}
    tests, first, decoding, compiled = (part["steps"] for part in results.values())
    assert results["tests"]["setup"]["transformers"].startswith("5.17.")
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
        and json.loads((out / "decoding.json").read_text()) == results["decoding"]
    )


def test_a_page_is_judged_by_the_flops_of_its_encoder_too():
    (result,) = Measurements(torch.device("cpu"), is_rehearsal=True).first_token("pixelprune", "qwen3.5")
    gains, shares = result["speed_up"], result["of_flop_ratio"]
    whole, decoder = (gains[x]["median"] / shares[x]["median"] for x in ("first_token", "prefill"))
    assert whole == pytest.approx(result["flop_ratio"]) and whole > decoder > 1


def test_a_part_outlives_failures_and_resumes_with_untried_steps(tmp_path):
    def step(name, error=None):
        def run():
            calls.append(name)
            yield {"had": len(calls)}
            if error:
                raise error

        return run

    errors = {"first": None, "raising": RuntimeError("illegal"), "killed": KeyboardInterrupt(), "last": None}
    path, calls, steps = tmp_path / "part.json", [], {name: step(name, x) for name, x in errors.items()}
    with pytest.raises(KeyboardInterrupt):
        gpu.run_measurements(gpu.PartFile(path, SETUP), steps)
    saved = gpu.read_steps(path, SETUP)
    assert list(statuses(saved).values()) == ["done", "failed", "stopped", "waiting"]
    assert "illegal" in saved["raising"]["error"] and saved["killed"]["result"] == {"had": 3}
    with pytest.raises(KeyboardInterrupt):
        gpu.run_measurements(gpu.PartFile(path, SETUP), steps)
    later = gpu.read_steps(path, SETUP)
    assert calls[3:] == ["last", "raising", "killed"]
    assert later["last"]["status"] == "done" and later["first"] == saved["first"]


def test_a_part_that_crashes_fails_and_the_next_still_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("subprocess.run", lambda command, **_: subprocess.CompletedProcess(command, 7))
    assert gpu.main(["decoding", "prefill", "--out", str(tmp_path)]) == 1
    assert capsys.readouterr().out.count("ended with status 7") == 2


def test_the_status_says_what_is_left_and_no_file_is_mixed_or_lost(tmp_path, capsys):
    path = tmp_path / "decoding.json"
    words = ["decoding", "--rehearse", "--out", str(tmp_path), "--seconds", "0.001"]
    assert gpu.main(words) == 3 and "resume: decoding" in capsys.readouterr().out
    gpu.PartFile(path, {**SETUP, "source": "older"}).save("h2o", "done")
    with pytest.raises(VLMPruneError, match="another source: pass --again"):
        gpu.PartFile(path, SETUP)
    assert gpu.main([*words, "--again"]) == 3 and not path.exists()
    with pytest.raises(SystemExit, match="2"):
        gpu.main(["decodin", *words])
    assert "did you mean 'decoding'" in capsys.readouterr().err
    for content in ("mine", '{"version": 1, "parts": {}}'):
        path.write_text(content)
        assert gpu.main([*words, "--again"]) == 2 and "not a file of these" in capsys.readouterr().err
        assert path.read_text() == content


def test_figures_are_judged_against_their_aims(tmp_path):
    def verdicts(part, *results):
        file = gpu.PartFile(tmp_path / f"{part}.json", SETUP)
        gpu.run_measurements(file, {str(i): [x].__iter__ for i, x in enumerate(results)})
        steps = gpu.read_steps(file.path, SETUP)
        found = [step["meets_aim"] for step in steps.values()]
        assert ["MISSES" in line for line in summary(part, steps, False)][1:] == [x is False for x in found]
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
