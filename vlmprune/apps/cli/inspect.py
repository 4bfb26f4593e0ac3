"""`vlmprune inspect`"""

import argparse
import json
import sys
from importlib import import_module

from vlmprune.apps.cli.arguments import (
    JSON_HELP,
    Parser,
    add_model_arguments,
    add_request_arguments,
    local_path,
    positive,
)
from vlmprune.apps.cli.output import printable, table
from vlmprune.apps.cli.request import ChosenModel, check_prompt, visuals_from
from vlmprune.errors import InputError, OptionError
from vlmprune.plan.options import amount, parse_value, whole_number

DEFAULT_LAYER = 2  # the one that FastV reads at k=3

DESCRIPTION = """
Show where the unpruned model looks while it answers one question. This helps you to choose the layer at
which to drop image tokens, and the size of the KV cache. The command prints two figures for each decoder
layer:

- Image attention is the share of its attention that the prompt's last token gives to the images, averaged
  over heads. A layer in which it has fallen off is a good value for `--k`, the layer at which a method such
  as `fastv` drops tokens.
- The hit rate shows how well a smaller cache would serve the answer. Among the prompt's entries to which a
  token of the answer gives at least 1% of a KV head's attention, it is the share that `snapkv` would keep
  at `--budget`.
"""


def add_arguments(parser: Parser) -> None:
    parser.description = DESCRIPTION
    add = parser.add_argument
    add_request_arguments(parser)
    add(
        "--budget",
        type=parse_value,
        default=0.2,
        metavar="B",
        help="Compute the hit rate for a cache of this size, given as a share of the prompt or as a number "
        "of entries. The default is %(default)s.",
    )
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        default=32,
        help="Compute the hit rate over at most this many tokens of the answer. The default is %(default)s.",
    )
    add(
        "--out",
        type=local_path,
        metavar="DIR",
        help="Save plots of both figures, and a map of the attention on the image, in this folder. This "
        "needs the plot extra.",
    )
    add(
        "--layer",
        type=parse_value,
        metavar="N",
        help=f"Draw the map for this layer, counted from 0. The default is {DEFAULT_LAYER}, or the nearest "
        "layer that has attention.",
    )
    add("--json", action="store_true", help=JSON_HELP)
    add_model_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    check_prompt(arguments.prompt)
    budget = amount("budget", arguments.budget)
    if arguments.out is not None:
        import_module("vlmprune.apps.viz.plots")  # now, rather than after the model has run
    elif arguments.layer is not None:
        raise OptionError("--layer is drawn on the image, so it needs --out")
    visuals = visuals_from(arguments)
    chosen = ChosenModel(arguments, visuals=visuals)
    last = chosen.checkpoint.config.text_config.num_hidden_layers - 1
    layer = None if arguments.layer is None else whole_number("layer", arguments.layer)
    if layer is not None and layer > last:
        raise OptionError(f"layer must be from 0 to {last}, not {layer}")

    from vlmprune.apps.inspection import inspect, nearest_with_attention
    from vlmprune.measure.encoder_cache import EncoderCache

    inputs, model = chosen.inputs(visuals, arguments.prompt), chosen.load()
    with EncoderCache(chosen.checkpoint.family(model)).replaying(inputs):
        found = inspect(model, budget=budget, max_new_tokens=arguments.max_new_tokens, **inputs)
    if arguments.json:
        print(json.dumps(found.to_dict()))
    else:
        figures = enumerate(zip(found.image_share, found.hit_rate, strict=True))
        rows = [
            [str(i), f"{share:.1%}", "-" if hits is None else f"{hits:.0%}"]
            for i, (share, hits) in figures
            if share is not None
        ]
        print(table([["layer", "image attention", f"SnapKV hit rate ({found.budget} entries)"], *rows]))
        print(
            f"\nImages are {found.image_token_share:.0%} of the tokens. A layer in which image attention has "
            "fallen off is a good value for --k, the layer at which tokens are dropped."
        )
    if (folder := arguments.out) is None:
        return
    layer = nearest_with_attention(found, DEFAULT_LAYER) if layer is None else layer
    heat = found.attention_map(chosen.seen_images(visuals), chosen.checkpoint.processor, layer)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        found.plot_image_share().savefig(folder / "image-share.png")
        found.plot_hit_rate().savefig(folder / "hit-rate.png")
        heat.save(folder / f"attention-layer-{layer}.png")
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None
    print(printable(f"plots saved in {folder}"), file=sys.stderr)
