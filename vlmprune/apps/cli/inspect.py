"""`vlmprune inspect`"""

import argparse
import json
import sys
from importlib import import_module

from vlmprune.apps.cli.arguments import (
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


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add_request_arguments(parser)
    add(
        "--budget",
        type=parse_value,
        default=0.2,
        metavar="B",
        help="SnapKV's, for its hit rate (default: 0.2)",
    )
    add("--max-new-tokens", type=positive, metavar="N", default=32, help="default: %(default)s")
    add("--out", type=local_path, metavar="DIR", help="draw the plots into this folder")
    add(
        "--layer",
        type=parse_value,
        metavar="N",
        help=f"whose attention to draw on the image (default: {DEFAULT_LAYER}, or the nearest that has any)",
    )
    add("--json", action="store_true", help="print one JSON object")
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
        print(f"\nImages are {found.image_token_share:.0%} of the tokens. Set k where attention falls off.")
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
