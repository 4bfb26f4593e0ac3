"""`vlmprune demo`"""

import argparse
import os
from importlib.util import find_spec

from vlmprune.apps.cli.arguments import Parser, add_model_arguments, add_plugin_argument, positive
from vlmprune.apps.cli.request import ChosenModel
from vlmprune.errors import OptionError, VLMPruneError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--port", type=positive, metavar="N", help="default: the first free one from 7860")
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: this machine only)"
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
