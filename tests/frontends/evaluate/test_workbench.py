"""From a method in a file to a paper's table: plug-ins, lists of options, seeds, LaTeX and measured costs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
from lmms_eval.evaluator import simple_evaluate
from support.paths import ROOT
from support.plugins import EXAMPLES
from support.processors import tiny_processor
from support.tiny import tiny_model

from vlmprune import VLMPruneError, prune
from vlmprune.apps.cli import main
from vlmprune.apps.evaluate.plugin import VLMPrune
from vlmprune.apps.evaluate.sweep.arms import list_arms
from vlmprune.apps.evaluate.sweep.settings import Sweep
from vlmprune.apps.evaluate.tasks.catalogue import Catalogue
from vlmprune.apps.evaluate.tasks.entry import TaskEntry
from vlmprune.evaluate import evaluate_model
from vlmprune.io.chat import VICUNA_SYSTEM, Turn
from vlmprune.measure.measurer import Measurer
from vlmprune.measure.responder import ModelResponder
from vlmprune.methods import METHODS

TASKS = ["--tasks", "mine.jsonl", "--max-new-tokens", "4"]


@pytest.fixture
def sweep(questions, checkpoints):
    def sweep(*flags):
        assert main(["eval", "--model", checkpoints("llava"), "--out", "out", *flags]) == 0
        return json.loads(Path("out/results.json").read_text())

    Path("mine.py").write_text("\n".join(EXAMPLES.values()))
    return sweep


def column(results, arm, name="answer"):
    return [sample[name] for sample in results["samples"] if sample["arm"] == arm]


def in_lmms_eval(model_args, batch_size=1):
    catalogue = Catalogue()
    return simple_evaluate(
        model="vlmprune",
        model_args=model_args,
        tasks=list(catalogue.load(TaskEntry.parse({"task": "mine.jsonl", "max_new_tokens": 4}), None)),
        task_manager=catalogue.manager(with_stock=False),
        batch_size=batch_size,
        bootstrap_iters=0,
    )


def answers(results):
    return [x["filtered_resps"][0] for x in sorted(results["samples"]["mine"], key=lambda x: x["doc_id"])]


@pytest.mark.parametrize(
    ("name", "options"),
    [("fold", {"keep": 3, "weight": 0.9}), ("salient", {"keep": 3}), ("keynorm", {"budget": 8})],
)
@pytest.mark.slow
def test_an_example_answers_alike_through_prune_eval_and_lmms_eval(sweep, checkpoints, name, options):
    flags = [word for key, value in options.items() for word in (f"--{key}", str(value))]
    results = sweep(*TASKS, "--methods", name, *flags, "--controls", "none", "--plugin", "mine.py")
    expected = column(results, results["arms"][1]["name"])
    assert expected != column(results, "unpruned")
    model, tasks = prune(tiny_model(), name, **options), [{"task": "mine.jsonl", "max_new_tokens": 4}]
    assert answers(evaluate_model(model, tiny_processor(), tasks)) == expected
    del METHODS[name]
    given = ",".join(f"{key}={value}" for key, value in options.items())
    assert (
        answers(in_lmms_eval(f"pretrained={checkpoints('llava')},plugin=mine.py,method={name},{given}", 3))
        == expected
    )


def test_editing_a_method_makes_its_answers_again_and_no_others(sweep, monkeypatch):
    flags, plans, run = (
        [*TASKS, "--plugin", "mine.py", "--methods", "salient,grid", "--controls", "none"],
        [],
        Measurer._run,
    )
    sweep(*flags)
    monkeypatch.setattr(
        Measurer, "_run", lambda self, x, plan, asked: plans.append(plan.name) or run(self, x, plan, asked)
    )
    before = sweep(*flags)
    assert not plans
    Path("mine.py").write_text(EXAMPLES["salient"].replace("return ", "return -"))
    assert column(sweep(*flags), "salient keep=0.5") != column(before, "salient keep=0.5")
    assert plans == ["salient"] * 7


def test_stored_features_without_keys_are_encoded_again_for_a_method_that_needs_them(sweep):
    sweep(*TASKS, "--methods", "scope", "--controls", "none")
    live = evaluate_model(
        prune(tiny_model(), "visionzip"), tiny_processor(), [{"task": "mine.jsonl", "max_new_tokens": 4}]
    )
    for _ in range(2):  # the second reads the files that the first wrote
        shutil.rmtree("out/answers"), Path("out/answers").mkdir()
        results = sweep(*TASKS, "--methods", "visionzip", "--controls", "none")
        assert column(results, "visionzip keep=0.5") == answers(live)


FAULTS = {
    "Restless": ("torch.rand(len(tokens))", "does not depend on the answer"),
    "Greedy": (
        "tokens.boxes[:, 0]\n    def spared(self, tokens, cut): return tokens.cells[:, 0] < 3",
        "holds its budget",
    ),
}


@pytest.mark.parametrize("name", ["fold+keynorm", "restless", "greedy", "nosy"])
def test_check_tests_a_users_method(sweep, checkpoints, capsys, name):
    source = "\n".join(
        f"@register_method\nclass {title}(TokenMethod):\n    def score(self, tokens): return {body}"
        for title, (body, _) in FAULTS.items()
    )
    source += "\n@register_method\nclass Nosy(CacheMethod):\n    def score(self, entries):\n"
    source += "        return entries.keys.norm(dim=3).flip(0)\n"
    Path("mine.py").write_text(Path("mine.py").read_text() + source)
    size = ["--budget", "12"] if name in ("fold+keynorm", "nosy") else []
    status = main(["check", checkpoints("llava"), "--plugin", "mine.py", "--method", name, *size])
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    expected = {
        **{x.lower(): check for x, (_, check) in FAULTS.items()},
        "nosy": "ignores the other rows",
    }.get(name)
    assert (
        (status, failed) == (0, [])
        if expected is None
        else status == 1 and any(expected in x for x in failed)
    )


def test_methods_lists_a_plug_ins_options(sweep, capsys):
    assert main(["methods", "--plugin", "mine.py", "--json"]) == 0
    fold = next(x for x in json.loads(capsys.readouterr().out) if x["name"] == "fold")
    assert fold["options"]["weight"]["default"] == 0.5 and fold["options"]["k"]["default"] == 2


@pytest.mark.slow
def test_lists_of_options_and_seeds(sweep, questions):
    questions.write_text(
        questions.read_text().replace('"answers": [', '"answers": ["w59", ')
    )  # it often says so
    flags = ["--methods", "fastv,random", "--fastv.k", "1,2", "--keep", "3,8", "--controls", "random"]
    results = sweep(*TASKS, *flags, "--seed", "0,1,2")
    arms = {arm["name"]: arm for arm in results["arms"]}
    methods = [f"{x} keep={n}" for x in ("fastv(fastv.k=1)", "fastv(fastv.k=2)", "random") for n in (3, 8)]
    assert sorted(x for x in arms if arms[x]["role"] == "method") == methods
    assert arms["fastv(fastv.k=2) keep=3"]["plan"].startswith("fastv(k=2, keep=3")
    for name in ("random keep=3", "random as keep=3"):
        runs = [column(results, f"{name} seed={seed}") for seed in range(3)]
        assert len(set(map(tuple, runs))) == 3 and len(arms[name]["kept_by_seed"]) == 3
        scores = [x for seed in range(3) for x in column(results, f"{name} seed={seed}", "score")]
        assert arms[name]["scores"]["mine"]["value"] == pytest.approx(fmean(scores))
    assert "over 3 seeds" in Path("out/table.md").read_text()
    assert sweep("--config", "out/config.yaml")["arms"] == results["arms"]
    alone = sweep(*TASKS, "--methods", "random", "--keep", "3", "--seed", "2", "--controls", "none")
    assert column(alone, "random keep=3") == column(results, "random keep=3 seed=2")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--k", "1,x"], "k must be a whole number"),
        (["--k", ","], "values for k is empty"),
        (["--k", "1,1"], "named twice"),
        (["--seeds", "1", "1"], "seed is named twice"),
        (["--seeds", "1,2", "--controls", "none"], "has no option 'seed'"),
        (["--tokens", "8", "--per", "tile"], "tokens counts over a whole prompt"),
        (["--k", ",".join(map(str, range(1001)))], "more than 1,000"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_list_is_refused_before_a_model_loads(questions, capsys, flags, message):
    assert main(["eval", "--model", "nowhere", *TASKS, *flags]) == 2
    assert message in capsys.readouterr().err


def test_the_latex_table_compiles_with_its_text_intact_and_is_remade_without_a_model(sweep):
    name = r"[a]_b & 50% \input{x} #$~^ <é>--"
    suite = {
        "tasks": [{"task": "mine.jsonl", "name": name, "max_new_tokens": 4}],
        "methods": [{"method": "grid", "label": "[Ours]*", "keep": [0.5, 0.25]}],
        "published": [{"arm": "[Ours]* keep=0.5", "source": "a paper\n\\bye", "scores": {name: 61.9}}],
    }
    Path("suite.yaml").write_text(json.dumps(suite))
    sweep("--config", "suite.yaml")
    figures = ["table.md", "table.tex", "plot.png", "plot.pdf", "plot.svg"]
    program = "import sys, vlmprune.apps.cli as c; c.main(['report', 'out', '--out', 'again'])"
    program += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert all(Path("again", x).read_bytes() == Path("out", x).read_bytes() for x in figures)
    assert (
        Path("out/plot.pdf").read_bytes().startswith(b"%PDF") and "<svg" in Path("out/plot.svg").read_text()
    )

    if shutil.which("pdflatex") is None:
        pytest.skip("pdflatex is not installed")
    preamble = r"\documentclass{article}\usepackage[paperwidth=40cm]{geometry}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(
        preamble + r"\begin{document}\input{out/table}\includegraphics{out/plot.pdf}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], check=True)
    import pypdfium2

    text = " ".join(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument("paper.pdf"))
    assert all(
        x in text for x in ("& 50%", "input{x} #$", "[Ours]* keep=0.25", "published, not run here 61.9")
    )


@pytest.mark.parametrize("content", [None, "{", "[]", '{"version": 1}', '{"version": 9}'])
def test_report_names_what_is_no_results_file(tmp_path, capsys, content):
    if content is not None:
        (tmp_path / "results.json").write_text(content)
    assert main(["report", str(tmp_path)]) == 2
    assert "results.json" in capsys.readouterr().err and not (tmp_path / "table.md").exists()


@pytest.mark.parametrize("method", ["fastv,k=1", "sparsevlm"])
def test_lmms_eval_solves_for_tokens_and_saves_the_measured_costs(sweep, checkpoints, method):
    flags = method.replace(",k=", " --k ").split()
    results = sweep(*TASKS, "--methods", *flags, "--tokens", "12", "--controls", "none")
    arm, given = results["arms"][1], f"pretrained={checkpoints('llava')},method={method},tokens=12"
    batched, alone = in_lmms_eval(given, batch_size=3), in_lmms_eval(given)
    assert answers(batched) == answers(alone) == column(results, arm["name"])
    for name in ("image_tokens_layer_average", "flops", "cache_bytes"):
        assert alone["throughput"][f"avg_mine_{name}"] == pytest.approx(arm[name])
    with pytest.raises(VLMPruneError, match="tokens or keep"):
        VLMPrune(checkpoints("llava"), method="fastv", tokens=12, keep=3)
    with pytest.raises(VLMPruneError, match="the plan has none"):
        VLMPrune(checkpoints("llava"), method="snapkv", tokens=12)


def test_stop_sequences_and_seed_and_the_answers_logits_alone():
    responder, chats = (
        ModelResponder(prune(tiny_model(), "fastv", k=1), tiny_processor()),
        [(Turn("user", ("w1",)),)],
    )
    (whole,) = responder.generate(chats, {"max_new_tokens": 6})
    stop = whole.split()[2]
    assert responder.generate(chats, {"max_new_tokens": 6, "stop_sequences": [stop]}) == [
        whole.partition(stop)[0].strip()
    ]
    state = torch.get_rng_state()
    sampled = [
        responder.generate(chats, {"max_new_tokens": 6, "temperature": 2.0, "seed": x}) for x in (0, 0, 1)
    ]
    assert sampled[0] == sampled[1] != sampled[2] and torch.equal(state, torch.get_rng_state())
    widths = []
    responder.model.lm_head.register_forward_hook(lambda module, args, output: widths.append(output.shape[1]))
    responder.likelihoods(chats * 2, ["w2 w3", "w4"])
    assert widths == [3]


def test_a_system_prompt_reaches_the_model(sweep, monkeypatch):
    chats, measure = [], Measurer.measure
    monkeypatch.setattr(
        Measurer, "measure", lambda self, chat, *rest: chats.append(chat) or measure(self, chat, *rest)
    )
    sweep(*TASKS, "--methods", "none", "--system-prompt", "vicuna", "--limit", "1")
    assert {chat[0] for chat in chats} == {Turn("system", (VICUNA_SYSTEM,))}


@pytest.mark.parametrize("name", ["llava-1.5", "qwen2.5-vl"])
def test_every_published_score_has_its_row_and_column(name):
    suite = Sweep.build(ROOT / "eval" / f"{name}.yaml", {}, "model")
    arms, tasks = {arm.name for arm in list_arms(suite)}, {task.name for task in suite.tasks}
    assert suite.published and all(
        row["arm"] in arms and set(row["scores"]) == tasks for row in suite.published
    )
