"""`vlmprune demo`"""

import argparse
import os
from importlib.util import find_spec

from vlmprune.apps.cli.arguments import Parser, add_model_arguments, add_plugin_argument, positive
from vlmprune.apps.cli.request import ChosenModel
from vlmprune.errors import OptionError, VLMPruneError

DESCRIPTION = """
Start a web page on which you can compare pruning methods on your own images and PDFs. It needs the demo
extra. The page has three tabs:

- Budgets runs one method at several strengths beside the unpruned model. It shows the answers, the dropped
  parts of the image, the memory and the times, and the line of code to copy.
- Methods runs several methods at one strength, and shows what each keeps in the KV cache of each layer.
- Attention shows the plots of `vlmprune inspect`.
"""
EPILOG = """
A budget sets the option that sizes the method, such as `keep`, `budget` or `effort`. For `kivi` it chooses
the nearest number of `bits`. If `vlmprune save` has stored methods with the model, the page starts with
those.

Each time comes from a single run, so other work on the machine can disturb it. Use `vlmprune bench` for
reliable times.

Requests take turns at the model, and closing the page ends a visitor's requests. Gradio's analytics and
public sharing are turned off.
"""


def add_arguments(parser: Parser) -> None:
    parser.description, parser.epilog = DESCRIPTION, EPILOG
    add = parser.add_argument
    add(
        "--port",
        type=positive,
        metavar="N",
        help="Listen on this port. The default is the first free one from 7860.",
    )
    add(
        "--host",
        default="127.0.0.1",
        help="Listen on this address. By default only this machine can connect. The demo has no login, so "
        "anyone who can reach the address can use it.",
    )
    add_model_arguments(parser)
    add_plugin_argument(parser)


def main(arguments: argparse.Namespace) -> None:
    if arguments.port is not None and arguments.port > 65535:
        raise OptionError(f"--port must be 65535 at most, not {arguments.port}")
    if find_spec("gradio") is None or find_spec("matplotlib") is None:
        raise VLMPruneError('the demo needs the demo extra: in the checkout, run pip install ".[demo]"')
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # read as gradio is imported
    chosen = ChosenModel(arguments)
    from vlmprune.apps.demo.app import serve
    from vlmprune.apps.demo.studio import Studio

    serve(Studio(chosen.load(), chosen.checkpoint), arguments.host, arguments.port)
