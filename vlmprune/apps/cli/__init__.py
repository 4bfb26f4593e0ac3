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

# Each one's module, which is imported only when it is named, and its summary.
COMMANDS = {
    "run": ("run", "answer a question about images, or about each page of many files"),
    "methods": ("methods", "list the methods and their options"),
    "inspect": ("inspect", "show where the unpruned model looks, layer by layer"),
    "bench": ("bench", "measure speed and memory against the stock model"),
    "eval": ("evaluate", "compare methods at several budgets, beside the unpruned model and controls"),
    "report": ("report", "remake the tables and plots of an evaluation, without running a model"),
    "tune": ("tune", "find the fastest plan that keeps your own answers, or test a given one"),
    "check": ("check", "test pruning on your weights and device, and a plan on your own files"),
    "save": ("save", "save a plan with a model, so that every command uses it"),
    "serve": ("serve", "answer OpenAI-style requests with one pruned model"),
    "demo": ("demo", "compare budgets and methods in a browser"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = Parser(
        prog="vlmprune", description="Prune image tokens and bound the cache of a vision-language model."
    )
    parser.add_argument("--version", action="version", version=f"vlmprune {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    words = sys.argv[1:] if argv is None else list(argv)
    for name, (module, summary) in COMMANDS.items():
        own = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            command = import_module(f"vlmprune.apps.cli.{module}")
            command.add_arguments(own)
            own.set_defaults(main=command.main)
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
