"""Count the 16-bit answers that differ from stock's under `exact`, and when stock runs them as one batch."""

import argparse
from typing import Any

import torch

from vlmprune import open_picture, prune
from vlmprune.apps.cli.arguments import DEFAULT_MODEL
from vlmprune.io.answers import Decoder
from vlmprune.io.chat import Turn, chat_inputs, placed
from vlmprune.io.loading import Checkpoint, pick_device

PROMPT, TOKENS, EDGE = "Describe this image in detail.", 40, 512


def main(files: list[str]) -> None:
    checkpoint = Checkpoint.open(DEFAULT_MODEL, EDGE)
    model = checkpoint.load(pick_device("auto"), torch.bfloat16)
    decoder = Decoder(checkpoint.processor, model.generation_config)
    chats = [(Turn("user", (open_picture(file), PROMPT)),) for file in files]

    def answers(own: Any, **settings: Any) -> list[str]:
        inputs = placed(chat_inputs(checkpoint.processor, checkpoint.config, own), model.device, model.dtype)
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, **settings)
        return [decoder.text(row) for row in output[:, inputs["input_ids"].shape[1] :]]

    stock = [answers([chat])[0] for chat in chats]
    found = {"stock in one batch": answers(chats)}
    prune(model, "exact", processor=checkpoint.processor)
    found["exact, no prediction"] = [answers([chat])[0] for chat in chats]
    found["exact, predicted"] = [
        answers([chat], prediction=x)[0] for chat, x in zip(chats, stock, strict=True)
    ]
    for name, own in found.items():
        print(f"{name}: {sum(a != b for a, b in zip(own, stock, strict=True))} of {len(files)} differ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+")
    main(parser.parse_args().images)
