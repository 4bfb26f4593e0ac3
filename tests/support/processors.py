"""Real processors for the tiny models, with a word-level tokenizer."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from support.tiny import FIRST_WORD, TILE_PIXELS, VOCABULARY, is_tiled, tiny_model

TEMPLATE = (
    "{% for message in messages %}{{ message['role'] }} {% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }} {% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def tiny_processor(variant="llava", **image_settings):
    special = [
        "<pad>",
        "<image>",
        "<fake_token_around_image>",
        "\n",
        "<global-img>",
        "<unk>",
        "<end_of_utterance>",
    ]
    special += [f"<unused{i}>" for i in range(len(special), FIRST_WORD)]
    markers = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    words = ["user", "assistant", "yes", "no", *(f"w{i}" for i in range(VOCABULARY))]
    vocabulary = {token: i for i, token in enumerate([*special, *markers, *words][:VOCABULARY])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens([*special, *markers])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", unk_token="<unk>", padding_side="left"
    )
    if is_tiled(variant):
        sizes = {"size": {"longest_edge": 3 * TILE_PIXELS}, "max_image_size": {"longest_edge": TILE_PIXELS}}
        images = transformers.Idefics3ImageProcessor(**{**sizes, **image_settings})
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=TEMPLATE)
    sizes = {
        "size": {"shortest_edge": TILE_PIXELS},
        "crop_size": {"height": TILE_PIXELS, "width": TILE_PIXELS},
    }
    kind = transformers.LlavaImageProcessor if "do_pad" in image_settings else transformers.CLIPImageProcessor
    return transformers.LlavaProcessor(
        kind(**{**sizes, **image_settings}),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    )


def save_checkpoint(folder, variant="llava"):
    tiny_model(variant).save_pretrained(folder)
    tiny_processor(variant).save_pretrained(folder)
    return str(folder)
