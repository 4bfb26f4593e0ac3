"""`vlmprune run --each`, on tiny checkpoints."""

import fcntl
import gc
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image
from support.documents import drawing, lock, write_pages
from support.processors import tiny_processor
from support.tiny import save_checkpoint, tiny_model
from support.videos import write_video
from support.zoo import FIRST_WORD

from vlmprune import open_pages, prune
from vlmprune.apps.batch.answerer import Answerer
from vlmprune.apps.batch.loader import Loader
from vlmprune.apps.cli import main

PAGES = [
    ("in/2.png", 1),
    ("in/10.jpg", 1),
    *(("in/a.pdf", n) for n in (1, 2, 3)),
    ("in/b.tiff", 1),
    ("in/b.tiff", 2),
]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda variant: save_checkpoint(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture
def command(tmp_path, monkeypatch, checkpoints):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    drawing(1).save("in/2.png")
    drawing(2, (40, 90)).save("in/10.jpg")
    write_pages("in/a.pdf", [drawing(3), drawing(4, (30, 30)), drawing(5)], resolution=200)
    write_pages("in/b.tiff", [drawing(6), drawing(7, (120, 20))])
    flags = ["--each", "--prompt", "w1 w2", "--max-new-tokens", "5", "--out", "out.jsonl"]
    return lambda variant="llava": ["run", "--model", checkpoints(variant), *flags]


@pytest.fixture
def each(command, capsys):
    def each(*flags, files=("in",), variant="llava", status=0):
        capsys.readouterr()
        assert main([*command(variant), *files, *flags]) == status
        return capsys.readouterr().err

    return each


@pytest.fixture
def batches(monkeypatch):
    """The pages of each batch that reached the model."""
    seen, generate = [], Answerer._generate

    def noted(self, pages, inputs):
        seen.append([(x.page.file, x.page.number) for x in pages])
        generate(self, pages, inputs)

    monkeypatch.setattr(Answerer, "_generate", noted)
    return seen


@contextmanager
def held_by_another(path):
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def answers(path="out.jsonl"):
    return sorted((x["file"], x["page"], x.get("answer")) for x in lines(path))


@pytest.mark.parametrize(
    ("variant", "method"),
    [("llava", "fastv+lookm"), ("idefics3", "auto"), ("qwen3-vl", "novel"), ("onevision", "none")],
)
def test_batches_give_what_generate_gives_for_each_page_alone(each, batches, variant, method):
    each("--method", method, "--batch-size", "4", variant=variant)
    assert batches == [PAGES[:4], PAGES[4:]]
    model, processor = tiny_model(variant), tiny_processor(variant)
    model = model if method == "none" else prune(model, method)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "w1 w2"}]}]
    text, expected = processor.apply_chat_template(chat, add_generation_prompt=True), []
    for file, page in PAGES:
        inputs = processor(text=[text], images=[list(open_pages(file, page))], return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
        expected.append((file, page, processor.decode(new, skip_special_tokens=True)))
    assert [(x["file"], x["page"], x["answer"]) for x in lines()] == expected
    assert len({answer for *_, answer in expected}) > 2


def test_videos_of_unequal_length_are_answered_as_alone(each, batches):
    for name, length in (("a.mp4", 2), ("b.mp4", 9), ("c.mp4", 30)):
        write_video(name, length)
    files = ["a.mp4", "in/2.png", "b.mp4", "c.mp4"]
    each("--frames", "4", files=files, variant="onevision")
    assert sorted(map(len, batches)) == [1, 1, 2]
    each("--frames", "4", "--batch-size", "1", "--out", "alone.jsonl", files=files, variant="onevision")
    assert lines() == lines("alone.jsonl")


@pytest.mark.filterwarnings("default::vlmprune.VLMPruneWarning")
def test_bad_files_get_an_error_line_and_are_tried_again_once_mended(each, batches):
    lock(write_pages(Path("in/locked.pdf"), [drawing(8)]))
    Path("in/cut.png").write_bytes(Path("in/2.png").read_bytes()[:200])
    write_pages("in/c.gif", [drawing(9), drawing(10)])
    assert "3 failed" in each(files=["in", "gone.png"], status=1)
    errors = {x["file"]: x["error"] for x in lines() if "answer" not in x}
    assert list(errors) == ["in/cut.png", "in/locked.pdf", "gone.png"]
    assert all(
        x in text for x, text in zip(("truncated", "password", "No such"), errors.values(), strict=True)
    )
    assert [x["file"] for x in lines() if "animated" in str(x.get("warnings"))] == ["in/c.gif"]

    batches.clear()
    drawing(11).save("in/cut.png")
    assert "2 failed" in each(files=["in", "gone.png"], status=1)
    assert batches == [[("in/cut.png", 1)]]
    assert len(lines()) == len({(x["file"], x["page"]) for x in lines()}) == len(PAGES) + 4


def test_a_page_that_the_processor_refuses_does_not_take_its_batch_with_it(each, monkeypatch):
    inputs = Loader.inputs

    def fussy(self, pages):
        if any(page.page.file == "in/10.jpg" for page in pages):
            raise ZeroDivisionError("too odd")
        return inputs(self, pages)

    monkeypatch.setattr(Loader, "inputs", fussy)
    assert "in/10.jpg, page 1: ZeroDivisionError: too odd" in each(status=1)
    assert [x["file"] for x in lines() if "error" in x] == ["in/10.jpg"] and len(lines()) == len(PAGES)


@pytest.mark.filterwarnings("default::vlmprune.VLMPruneWarning")
def test_out_of_memory_halves_the_batch_but_one_huge_page_does_not(each, batches, monkeypatch):
    each("--out", "whole.jsonl")
    generate = Answerer._generate

    def within(fits):
        def limited(self, pages, inputs):
            if not fits(pages):
                raise torch.OutOfMemoryError("CUDA out of memory")
            generate(self, pages, inputs)

        batches.clear()
        monkeypatch.setattr(Answerer, "_generate", limited)

    within(lambda pages: len(pages) <= 2)
    assert each("--batch-size", "4").count("out of memory") == 1
    assert (lines(), list(map(len, batches))) == (lines("whole.jsonl"), [2, 2, 2, 1])
    within(lambda pages: all(x.page.file != "in/2.png" for x in pages))
    assert "does not fit in memory" in each("--batch-size", "4", "--out", "huge.jsonl", status=1)
    assert batches[-1] == PAGES[4:]


@pytest.mark.slow
def test_a_killed_run_resumes_in_two_processes_with_nothing_lost_or_doubled(each, command):
    write_pages("in/long.tiff", [drawing(n, (32, 32)) for n in range(41)])
    each("--out", "whole.jsonl")
    arguments, out = ["-m", "vlmprune", *command(), "in", "--batch-size", "2"], Path("out.jsonl")
    with subprocess.Popen([sys.executable, *arguments]) as child:
        while child.poll() is None and not (out.exists() and out.read_text().count("\n") >= 4):
            time.sleep(0.005)
        child.kill()
    before = out.read_text()
    assert 4 <= before.count("\n") < 40
    out.write_text(before + '{"file": "in/lo')
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *launcher, *arguments], check=True, timeout=300)
    assert out.read_text().startswith(before)
    assert answers() == answers("whole.jsonl")


def test_answers_to_a_prompt_that_this_run_lacks_are_never_mixed_in(each):
    each("--pages", "1", "--prompt", "w3")
    before = Path("out.jsonl").read_bytes()
    assert "another prompt" in each(status=2)
    assert Path("out.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--keep", "0.3"], "another plan"),
        (["--method", "fastv"], "another plan"),
        (["--max-new-tokens", "6"], "another max_new_tokens"),
        (["--dpi", "100"], "another dpi"),
        (["--dtype", "bfloat16"], "another dtype"),
        (["--tags"], "another tags"),
        (["--model", "tuned"], "another model"),
    ],
)
def test_answers_made_otherwise_are_never_mixed_in(each, flags, named):
    each("--pages", "1")
    before, model = Path("out.jsonl").read_bytes(), tiny_model()
    model.lm_head.weight[FIRST_WORD:] += 0.01
    model.save_pretrained(save_checkpoint("tuned"))
    assert named in each(*flags, status=2)
    assert Path("out.jsonl").read_bytes() == before


@pytest.mark.filterwarnings("default::vlmprune.VLMPruneWarning")
def test_a_page_is_known_under_another_name_or_after_a_move_but_not_after_an_edit(each, batches, checkpoints):
    each("--pages", "2-")
    assert len(lines()) == len(PAGES) - 2
    shutil.copytree(checkpoints("llava"), "renamed")
    batches.clear()
    each("--model", "renamed", "--batch-size", "3", files=[os.path.abspath("in/2.png"), "in"])
    assert batches == [[("in/a.pdf", 1), ("in/b.tiff", 1)]]

    os.mkdir("moved")
    for name in ("in", "out.jsonl"):
        shutil.move(name, "moved")
    os.chdir("moved")
    Path("out.jsonl").write_bytes(
        b"\xef\xbb\xbf" + Path("out.jsonl").read_bytes().replace(b"\n", b"\r\n").strip()
    )
    drawing(12).save("in/2.png")
    batches.clear()
    assert "1 file(s) changed" in each()
    assert batches == [[("in/2.png", 1)]]
    assert [x[:2] for x in answers()] == sorted(PAGES)


def test_a_renamed_or_linked_folder_is_not_answered_again_and_a_namesake_takes_no_ones_line(each, batches):
    each(files=["in/a.pdf#page=1", "./in/a.pdf#page=2", "in"])
    os.rename("in", "done")
    os.symlink("done", "link")
    for name in ("done", "link"):
        each(files=[name])
    assert len(batches) == 1 and [x[:2] for x in answers()] == sorted((f"done{x[2:]}", n) for x, n in PAGES)

    before = lines()
    shutil.rmtree("done")
    os.makedirs("tuesday/done")
    os.chdir("tuesday")
    drawing(12).save("done/2.png")
    each("--out", "../out.jsonl", files=["done"])
    assert lines("../out.jsonl")[:-1] == before


def test_a_copy_gets_its_own_line_and_a_renamed_file_keeps_its_line_without_the_model(each, batches):
    each()
    before = {(file, page): answer for file, page, answer in answers()}
    shutil.copy("in/a.pdf", "in/copy.pdf")
    os.rename("in/2.png", "in/new.png")
    batches.clear()
    each()
    before["in/new.png", 1] = before.pop(("in/2.png", 1))
    before |= {("in/copy.pdf", n): before["in/a.pdf", n] for n in (1, 2, 3)}
    assert not batches and answers() == sorted((*place, answer) for place, answer in before.items())

    os.rename("in", "done")  # two of its files now have the same content
    each(files=["done"])
    assert not batches and [x[:2] for x in answers()] == sorted((f"done{x[2:]}", n) for x, n in before)


@pytest.mark.filterwarnings("default::vlmprune.VLMPruneWarning")
def test_lines_outside_the_range_stay_unless_their_pages_are_gone(each):
    write_pages("c.tiff", [drawing(1), drawing(2, (1000, 2)), drawing(3), drawing(4)])
    each("--pages", "1-2", files=["c.tiff"], status=1)
    each("--pages", "3-", files=["c.tiff"])
    assert ["error" in x for x in lines()] == [False, True, False, False]
    write_pages("c.tiff", [drawing(n) for n in (5, 6, 7)])
    each("--pages", "3", files=["c.tiff"])
    assert [x["page"] for x in lines()] == [1, 2, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "line 1 is not an answer"),
        ('{"file": "a.png", "page": 1, "answer": "theirs"}', "line 1 is not an answer"),
        ('{"file": "a.png", "version": 2}\n', "has version 2"),
    ],
)
def test_a_file_of_something_else_is_left_as_it_is(each, content, message):
    Path("out.jsonl").write_text(content)
    assert message in each(status=2)
    assert Path("out.jsonl").read_text() == content


def test_a_second_run_on_the_same_file_and_a_full_disk_get_one_line(each, monkeypatch):
    with held_by_another(".out.jsonl.lock"):
        assert "another run is writing" in each(status=2)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assert "cannot write out.jsonl: No space left" in each(status=2).splitlines()[-1]


def test_odd_names_survive_and_a_tilde_is_home(each, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    names = ["=1+1 \u2028 Счёт.png", os.fsdecode(b"caf\xe9.png")]
    for name in names:
        drawing(1).save(name, "PNG")
    each("--out", "~/o/a.jsonl", files=names)
    assert [x["file"] for x in lines("home/o/a.jsonl")] == names
    assert "2 were answered before" in each("--out", "~/o/a.jsonl", files=names)


def test_the_next_batch_loads_while_the_model_works_and_earlier_ones_are_freed(each, monkeypatch):
    write_pages("long.tiff", [drawing(n, (33, 31)) for n in range(12)])
    loaded, held, load, generate = threading.Semaphore(0), [], Loader._load, Answerer._generate

    def loading(self, chunk):
        result = load(self, chunk)
        loaded.release()
        return result

    def waiting(self, pages, inputs):
        for _ in range(2 if not held else pages[0].page.number < 11):  # this batch's, and then the next one's
            assert loaded.acquire(timeout=60)
        held.append(sum(type(x) is Image.Image and x.size == (33, 31) for x in gc.get_objects()))
        generate(self, pages, inputs)

    monkeypatch.setattr(Loader, "_load", loading)
    monkeypatch.setattr(Answerer, "_generate", waiting)
    each("--batch-size", "2", files=["long.tiff"])
    assert len(held) == 6 and max(held) <= 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--compare"], "for one request"),
        (["--out", "in"], "must name a file"),
        (["--pages", "2-1"], "pages count from 1"),
        (["--prompt", "<image>"], "remove <image>"),
        (["--k", "9"], "out of range"),
    ],
)
def test_bad_input_is_refused_before_any_line_is_written(each, flags, message):
    assert message in each(*flags, status=2)
    assert not os.path.exists("out.jsonl")
