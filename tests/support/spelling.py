"""A tiny checkpoint whose tokens are bytes, so that it can write JSON and markup."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.processors import SPECIAL, tiny_processor
from support.tiny import tiny_model

END = "<end_of_utterance>"


def save_spelling_checkpoint(folder, tags=()):
    special = [token.replace("\n", "<newline>") for token in SPECIAL]
    vocabulary = {x: i for i, x in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *tags])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([*special, *tags])
    model, processor = tiny_model("llava"), tiny_processor("llava")
    processor.tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token=END,
        extra_special_tokens={"image_token": "<image>"},
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model.resize_token_embeddings(len(vocabulary), mean_resizing=False)
        for weight in (model.get_input_embeddings().weight, model.lm_head.weight):
            weight.normal_(std=0.25)
    model.generation_config.update(suppress_tokens=None, eos_token_id=vocabulary[END])
    model.config.text_config.max_position_embeddings = 2048
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return str(folder)
