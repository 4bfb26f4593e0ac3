"""The `vlmprune` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from vlmprune import __version__
from vlmprune.apps.cli.arguments import Parser
from vlmprune.apps.cli.output import one_line, say
from vlmprune.errors import VLMPruneError
from vlmprune.requirements import check_transformers

# For each command: its module, which is imported only when the command is named, and a one-line summary.
COMMANDS = {
    "run": ("run", "answer a question about images, or convert documents page by page"),
    "methods": ("methods", "list the methods and their options"),
    "inspect": ("inspect", "show how much attention the image gets in each layer"),
    "bench": ("bench", "measure the speed and memory of methods against the unpruned model"),
    "eval": ("evaluate", "measure the accuracy of methods on benchmarks or on your own questions"),
    "report": ("report", "make tables and plots of an evaluation, or a page for reviewing answers"),
    "tune": ("tune", "find the fastest method that keeps the quality of your answers"),
    "check": ("check", "test that pruning works on your model, and is safe on your files"),
    "save": ("save", "store a choice of methods with a model, so that every command uses it"),
    "serve": ("serve", "answer OpenAI-style requests with one pruned model"),
    "demo": ("demo", "compare budgets and methods in a browser"),
}


def fill_parser(parser: Parser, name: str) -> Parser:
    """Give the parser the description and the arguments of this command."""
    module, summary = COMMANDS[name]
    command = import_module(f"vlmprune.apps.cli.{module}")
    parser.description = f"{summary[0].upper()}{summary[1:]}."  # most commands replace it with a longer one
    command.add_arguments(parser)
    parser.set_defaults(main=command.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = Parser(
        prog="vlmprune",
        description="Make a vision-language model faster and smaller by pruning its image tokens and "
        "compressing its KV cache, and measure what that costs in accuracy.",
        epilog="Run `vlmprune COMMAND --help` to read about a command. Bad input gets a one-line error "
        "message and exit status 2.",
    )
    parser.add_argument("--version", action="version", version=f"vlmprune {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    words = sys.argv[1:] if argv is None else list(argv)
    for name, (_, summary) in COMMANDS.items():
        own = commands.add_parser(name, help=summary)
        if words[:1] == [name]:
            fill_parser(own, name)
    try:
        arguments = parser.parse_args(words)
        if "main" not in arguments:
            parser.error(f"name a command: {', '.join(commands.choices)}")
        check_transformers()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # we set our own limit
            status: int = arguments.main(arguments) or 0
        sys.stdout.flush()
    except VLMPruneError as error:
        print(f"vlmprune: error: {one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # such as a full disk
        print(f"vlmprune: error: {one_line(error)}", file=sys.stderr)
        return 2
    return status
