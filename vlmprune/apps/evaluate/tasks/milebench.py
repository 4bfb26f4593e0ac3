"""MileBench (Song et al. 2024, arXiv:2404.18532), read from the folder of its unpacked sets.

Each column of LOOK-M's table (arXiv:2406.18139) is one task.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import datasets
from lmms_eval.api.task import ConfigurableTask

from vlmprune.apps.evaluate.requests import MARKS
from vlmprune.apps.evaluate.tasks.entry import TaskEntry
from vlmprune.apps.evaluate.tasks.milebench_scoring import (
    NEEDLE_SETS,
    mean_of_sets,
    normalised,
    option_letter,
    score_answer,
)
from vlmprune.errors import InputError, OptionError, first_line, suggestion, warn
from vlmprune.io.visuals import open_visuals

COLUMNS = {
    "T-1": ("ActionLocalization", "ActionPrediction", "ActionSequence"),
    "T-2": ("ObjectExistence", "ObjectInteraction", "MovingAttribute", "ObjectShuffle"),
    "T-3": ("EgocentricNavigation", "MovingDirection"),
    "T-4": ("CounterfactualInference", "StateChange", "CharacterOrder", "SceneTransition"),
    "S-1": ("WebQA", "TQA", "MultiModalQA", "WikiVQA"),
    "S-2": ("SlideVQA", "OCR-VQA", "DocVQA"),
    "S-3": ("Spot-the-Diff", "CLEVR-Change", "IEdit"),
    "S-4": ("MMCoQA", "ALFRED"),
    "S-5": ("nuscenes",),
    "Needle": NEEDLE_SETS,
    "Retrieval": ("GPR1200",),
}
# The columns that each task name stands for, as in milebench_t1 and milebench_needle.
TASKS = {"milebench": list(COLUMNS)} | {f"milebench_{x.lower().replace('-', '')}": [x] for x in COLUMNS}
PROMPT_TOKENS, IMAGE_TOKENS, ANSWER_TOKENS = 4096, 576, 512
PLACEHOLDER = re.compile(r"\{(?:image|table)#(\d+)\}")
IMAGE = "<image>"


@dataclass(frozen=True)
class Sample:
    set_name: str
    place: str  # the file and the sample's id, for messages
    instruction: str
    texts: list[str]  # the context around its images, so there is one more text than there are images
    images: list[str]
    reference: str
    options: list[str]  # empty for an open-ended question


def check_entry(entry: TaskEntry) -> None:
    if entry.task not in TASKS:
        raise OptionError(f"unknown task {entry.task!r}; {suggestion(entry.task, TASKS)}")
    entry.refuse("metric", "instruction", "seed", "encoding", "dpi", "pages", "settings")
    if len(TASKS[entry.task]) > 1:
        entry.refuse("name")


def load_columns(entry: TaskEntry, limit: int | None, tokenizer: Callable[[], Any]) -> Iterator[Any]:
    """Every set is read and checked first, because opening the images takes much longer."""
    if entry.data is None:
        raise OptionError(
            f"task {entry.task} needs MileBench's files: download and unpack the data set "
            "FreedomIntelligence/MileBench, and name the folder of its sets with --data or the task's data"
        )
    folder, names = Path(entry.data), [name for column in TASKS[entry.task] for name in COLUMNS[column]]
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder: name the one that holds MileBench's unpacked sets")
    if missing := [name for name in names if not (folder / name / f"{name}.json").is_file()]:
        raise InputError(
            f"{folder} lacks {len(missing)} of the {len(names)} sets of task {entry.task}: "
            f"{', '.join(missing)}. Each needs a file such as {missing[0]}/{missing[0]}.json"
        )
    sets = {name: read_set(folder, name) for name in names}
    for column in TASKS[entry.task]:
        # The sets take turns, so that a limit leaves some samples of each.
        turns = chain.from_iterable(zip_longest(*(sets[name] for name in COLUMNS[column])))
        samples = [sample for sample in turns if sample is not None][:limit]
        yield ColumnTask(entry.name or column, samples, tokenizer(), entry.max_new_tokens or ANSWER_TOKENS)


def read_set(folder: Path, name: str) -> list[Sample]:
    path = folder / name / f"{name}.json"
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}") from None
    place, samples, unplaced = str(path), [], []
    try:
        about = _field(content, "meta_data", dict)
        instructions, kind = _field(about, "task_instruction", list), _field(about, "question_type", str)
        if kind not in ("multi-choice", "open-ended"):
            raise InputError(f"question_type must be multi-choice or open-ended, not {kind!r}")
        for index, record in enumerate(_field(content, "data", list)):
            place = f"{path}, sample {record.get('sample_id', index) if isinstance(record, dict) else index}"
            samples.append(_sample(path.parent, place, record, instructions, kind == "multi-choice"))
            if len(set(samples[-1].images)) < len(set(map(str, record["task_instance"]["images_path"]))):
                unplaced.append(place)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if not samples:
        raise InputError(f"{path} holds no samples")
    if unplaced:
        warn(f"{len(unplaced)} sample(s) list an image that their context never shows, as in {unplaced[0]}")
    return samples


def _field(record: object, name: str, *kinds: type) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise InputError(f"there is no {name}")
    if not isinstance(record[name], kinds):
        raise InputError(f"{name} must be of type {kinds[0].__name__}, not {type(record[name]).__name__}")
    return record[name]


def _sample(folder: Path, place: str, record: object, instructions: list[Any], is_choice: bool) -> Sample:
    instance, number = _field(record, "task_instance", dict), _field(record, "task_instruction_id", int)
    context, files = _field(instance, "context", str), _field(instance, "images_path", list)
    reference = str(_field(record, "response", str, int, float))
    if not 0 <= number < len(instructions):
        raise InputError(f"task_instruction_id is {number}, and the set has {len(instructions)} instructions")
    options = [str(x) for x in _field(instance, "choice_list", list)] if is_choice else []
    if is_choice:
        if normalised(reference) not in map(normalised, options):
            raise InputError(f"the response {reference!r} is not in choice_list")
        lettered = [f"{option_letter(index)}. {option}" for index, option in enumerate(options)]
        lines = "\n".join(options if folder.name == "GPR1200" else lettered)
        context += f"\nChoice list: \n{lines}\nYour answer is: "
    # A literal <image> in the text would be taken for the place of an image.
    pieces, instruction = PLACEHOLDER.split(MARKS.sub("", context)), MARKS.sub("", str(instructions[number]))
    shown = [int(x) for x in pieces[1::2]]
    if absent := [x for x in shown if not 1 <= x <= len(files)]:
        raise InputError(f"the context shows image {absent[0]}, and images_path lists {len(files)}")
    images = [str(folder / "images" / str(files[x - 1])) for x in shown]
    return Sample(folder.name, place, instruction, pieces[::2], images, reference, options)


def truncated(sample: Sample, tokenizer: Any) -> tuple[str, list[str]]:
    """Return the prompt, with a mark for each image, and the images that it keeps.

    The instruction always stays. Whole texts and images are then taken from the end until one does not fit.
    """

    def tokens(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    room, last = max(0, PROMPT_TOKENS - len(tokens(sample.instruction))), tokens(sample.texts[-1])
    context = sample.texts[-1] if len(last) <= room else tokenizer.decode(last[len(last) - room :])
    room -= len(last)
    images: list[str] = []
    for image, text in zip(sample.images[::-1], sample.texts[-2::-1], strict=True):
        if (room := room - IMAGE_TOKENS) < 0:
            break
        context, images = IMAGE + context, [image, *images]
        if (room := room - len(tokens(text))) < 0:
            break
        context = text + context
    # LOOK-M's code puts a newline after each of two adjacent images.
    return f"{sample.instruction}\n{context}".replace(IMAGE * 2, f"{IMAGE}\n" * 2), images


class ColumnTask(ConfigurableTask):
    """The samples of one column. The images that their prompts keep are opened once, to check them."""

    def __init__(self, name: str, samples: Sequence[Sample], tokenizer: Any, max_new_tokens: int) -> None:
        self._docs: list[dict[str, Any]] = []
        opened: set[str] = set()
        for index, sample in enumerate(samples):
            prompt, images = truncated(sample, tokenizer)
            try:
                for image in sorted(set(images) - opened):
                    open_visuals(image, 1)
            except InputError as error:
                raise InputError(f"{sample.place}: {error}") from None
            opened.update(images)
            self._docs.append({"index": index, "prompt": prompt, "images": images})

        def score(doc: Mapping[str, Any], results: Sequence[str]) -> dict[str, Any]:
            sample = samples[doc["index"]]
            value = score_answer(sample.set_name, results[0], sample.reference, sample.options)
            return {"score": {"set": sample.set_name, "score": value}}

        super().__init__(
            config={
                "task": name,
                "test_split": "test",
                "output_type": "generate_until",
                "doc_to_visual": lambda doc: doc["images"],
                "doc_to_text": lambda doc: doc["prompt"],
                "doc_to_target": lambda doc: samples[doc["index"]].reference,
                "process_results": score,
                "metric_list": [{"metric": "score", "aggregation": mean_of_sets, "higher_is_better": True}],
                "generation_kwargs": {
                    "min_new_tokens": 1,
                    "max_new_tokens": max_new_tokens,
                    "do_sample": False,
                },
            }
        )

    def download(self, dataset_kwargs: Any = None) -> None:
        docs = datasets.Dataset.from_list(self._docs)
        self.dataset = self.dataset_no_image = datasets.DatasetDict(test=docs)
