"""The `vlmprune` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from vlmprune import __version__
from vlmprune.cli import bench, check, demo, evaluate, inspect, methods, run, tune
from vlmprune.cli.arguments import Parser
from vlmprune.cli.output import one_line
from vlmprune.errors import VLMPruneError
from vlmprune.requirements import check_transformers


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = Parser(
        prog="vlmprune", description="Prune image tokens and bound the cache of a vision-language model."
    )
    parser.add_argument("--version", action="version", version=f"vlmprune {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in (run, methods, inspect, bench, evaluate, tune, check, demo):
        command.add_parser(commands)
    try:
        arguments = parser.parse_args(argv)
        if "main" not in arguments:
            parser.error(f"name a command: {', '.join(commands.choices)}")
        check_transformers()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {one_line(message)}", file=sys.stderr
            )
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
    return status
