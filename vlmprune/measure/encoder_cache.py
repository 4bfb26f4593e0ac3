"""Encoding each image once, and keeping its features with the time that they took."""

import json
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.io.files import write_bytes
from vlmprune.measure.features import Encoded, Features, Visual, encode, replaying, visuals_of
from vlmprune.measure.keys import digest, plan_key, tensor_bytes
from vlmprune.measure.migration import old_encoder_key, old_features_are_whole
from vlmprune.models import Family
from vlmprune.plan.plan import EncoderPlan, Plan

FEATURES_VERSION = 1
STORED_NAMES = {"tiles": "squares", "tiles_encoded": "squares_encoded"}  # as version 1 spells them
MOST_IN_MEMORY = 64


class EncoderCache:
    """In memory, for the images that were used last."""

    def __init__(self, family: Family, plans: Sequence[Plan] = ()) -> None:
        """If any of the `plans` to come reads the stock encoder, one pass serves it and all the others."""
        self.family = family
        readers = [x.encoder for x in plans if x.encoder and x.vision is None]
        self._reader = max(readers, key=lambda x: x.records_keys, default=None)
        self._memory: OrderedDict[str, Encoded] = OrderedDict()
        self._last: tuple[object, list[Visual]] = (None, [])

    def visuals(self, inputs: Mapping[str, Any]) -> list[Visual]:
        if self._last[0] is not inputs:  # several plans run on one request, and hashing its pixels is slow
            self._last = inputs, list(visuals_of(self.family, inputs))
        return self._last[1]

    @contextmanager
    def replaying(self, inputs: Mapping[str, Any], plan: Plan | None = None) -> Iterator[list[Encoded]]:
        """Within this, the model's encoder returns the stored features of this batch of one."""
        pairs = [
            (visual, self.get(visual, plan.encoder if plan else None)) for visual in self.visuals(inputs)
        ]
        with replaying(self.family.model, pairs):
            yield [encoded for _, encoded in pairs]

    def get(self, visual: Visual, plan: EncoderPlan | None) -> Encoded:
        """The features, with the time that they would take under this plan alone."""
        encoded = self._stored(visual, plan)
        if plan is None:
            return Encoded(encoded.features, encoded.seconds - encoded.selection_seconds)
        unused = 0.0 if plan.records_keys else encoded.key_seconds
        return Encoded(
            encoded.features, encoded.seconds - unused, encoded.images, encoded.selection_seconds - unused
        )

    def _stored(self, visual: Visual, plan: EncoderPlan | None) -> Encoded:
        key = digest(visual.content, _plan_parts(plan))
        self._memory[key] = encoded = self._or_encoded(self._memory.pop(key, None), visual, plan)
        if len(self._memory) > MOST_IN_MEMORY:
            self._memory.popitem(last=False)
        return encoded

    def _or_encoded(self, found: Encoded | None, visual: Visual, plan: EncoderPlan | None) -> Encoded:
        needs_keys = plan is not None and plan.records_keys
        if found is not None and (
            plan is None or (found.images and not (needs_keys and found.images[0].keys is None))
        ):
            return found
        encoded = encode(self.family, visual, plan or self._reader)
        if found is None:
            return encoded
        # This pass only records more. The earlier time stands for the work that both did, because a second
        # measurement would show as a saving or a cost between plans that run the same encoder.
        added = encoded.selection_seconds - found.selection_seconds
        return replace(encoded, seconds=found.seconds + added, key_seconds=added if found.images else 0.0)


class DiskEncoderCache(EncoderCache):
    """In a folder, which several runs and processes may share."""

    def __init__(self, family: Family, plans: Sequence[Plan], folder: Path, fingerprint: str) -> None:
        super().__init__(family, plans)
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.identity = folder, digest(FEATURES_VERSION, fingerprint, transformers.__version__)

    def _stored(self, visual: Visual, plan: EncoderPlan | None) -> Encoded:
        path, found = self._path(visual, *_plan_parts(plan)), None
        with FileLock(path.with_suffix(".lock")):  # another process may have reached the same image
            if not path.exists() and (old_key := old_encoder_key(plan)):
                with suppress(FileNotFoundError):
                    self._path(visual, old_key).rename(path)
            # A file that is missing, cut short or damaged is simply made again.
            with suppress(FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError):
                found = _read(path, self.family.model.device)
            if (encoded := self._or_encoded(found, visual, plan)) is not found:
                _write(path, encoded)
        return encoded

    def _path(self, visual: Visual, *plan_parts: object) -> Path:
        return self.folder / f"{digest(self.identity, visual.content, *plan_parts)}.safetensors"


def _plan_parts(plan: EncoderPlan | None) -> list[object]:
    """What a vision method adds to the key of an image's features."""
    return [] if plan is None or plan.vision is None else [plan_key(Plan(vision=plan.vision)), plan.records]


def _write(path: Path, encoded: Encoded) -> None:
    lengths = [len(x) if isinstance(x, list) else None for x in encoded.features]
    tensors = [x for part in encoded.features for x in (part if isinstance(part, list) else [part])]
    details = {"version": FEATURES_VERSION, "seconds": encoded.seconds, "lengths": lengths}
    named = {str(i): x for i, x in enumerate(tensors)}
    images: list[dict[str, Any]] = [{} for _ in encoded.images]
    for i, output in enumerate(encoded.images):
        for field, value in vars(output).items():
            name = STORED_NAMES.get(field, field)
            if isinstance(value, torch.Tensor):
                named[f"trace {i} {name}"] = value
            else:
                images[i][name] = value
    details |= {"traces": images, "selection_seconds": encoded.selection_seconds}
    details["key_seconds"] = encoded.key_seconds
    copies = {name: x.cpu().contiguous().clone() for name, x in named.items()}
    metadata = {key: json.dumps(value) for key, value in details.items()}
    write_bytes(path, save(copies, {**metadata, "checksum": str(_checksum(copies))}))


def _checksum(tensors: Mapping[str, torch.Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensor_bytes(tensors[name]), total)
    return total


def _is_whole(tensors: Mapping[str, torch.Tensor], details: Mapping[str, Any]) -> bool:
    if "checksum" in details:
        return bool(details["checksum"] == _checksum(tensors))
    return old_features_are_whole(tensors, details)


def _read(path: Path, device: torch.device) -> Encoded | None:
    with safe_open(path, "pt") as file:
        details = {key: json.loads(value) for key, value in (file.metadata() or {}).items()}
        stored = {name: file.get_tensor(name) for name in list(file.keys())}
        if not _is_whole(stored, details):
            return None
        tensors = (stored[str(i)].to(device) for i in count())
        features: list[Features] = [
            next(tensors) if length is None else [next(tensors) for _ in range(length)]
            for length in details["lengths"]
        ]
        names = {STORED_NAMES.get(x.name, x.name): x.name for x in fields(EncoderOutput)}
        images = []
        for i, own in enumerate(details.get("traces", ())):  # an older file lacks the later fields
            own |= {x: stored[key] for x in names if (key := f"trace {i} {x}") in stored}
            images.append(EncoderOutput(**{names[x]: own[x] for x in names if x in own}))
    parts = details.get("selection_seconds", 0.0), details.get("key_seconds", 0.0)
    return Encoded(features, details["seconds"], images, *parts)
