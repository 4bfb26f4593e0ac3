"""`vlmprune serve`"""

import argparse
import socket
from importlib.metadata import version
from importlib.util import find_spec

from vlmprune.apps.cli.arguments import (
    DEFAULT_MODEL,
    Parser,
    add_audit_argument,
    add_model_arguments,
    add_plan_arguments,
    local_path,
    positive,
)
from vlmprune.apps.cli.output import say
from vlmprune.apps.cli.plans import plan_from
from vlmprune.apps.cli.request import ChosenModel
from vlmprune.errors import OptionError, VLMPruneError
from vlmprune.io.video import DEFAULT_FRAMES, frame_count

LEAST_TRANSFORMERS = 5, 27  # earlier servers are built in other ways


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="MODEL", help="the model, unless --model names it")
    add_model_arguments(parser)
    add_plan_arguments(parser, "the model's saved plan, or else exact; with --keep, auto; none is stock")
    add("--host", default="127.0.0.1", help="the address to listen on (default: this machine only)")
    add("--port", type=positive, default=8000, metavar="N", help="default: %(default)s")
    add(
        "--max-request-mb",
        type=positive,
        default=32,
        metavar="N",
        help="for a body, and for each file that it names (default: %(default)s)",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="let requests name URLs on this host",
    )
    add("--allow-folder", type=local_path, metavar="DIR", help="let requests name files in this folder")
    add(
        "--frames",
        type=positive,
        default=DEFAULT_FRAMES,
        metavar="N",
        help="taken from each video (default: %(default)s)",
    )
    add_audit_argument(add)
    parser.set_defaults(model=None)


def main(arguments: argparse.Namespace) -> None:
    if arguments.name and arguments.model:
        raise OptionError("name the model once")
    arguments.model, folder = arguments.name or arguments.model or DEFAULT_MODEL, arguments.allow_folder
    if folder is not None and not folder.is_dir():
        raise OptionError(f"--allow-folder {folder} is not a folder")
    if wrong := [x for x in arguments.allow_host if "/" in x or x.count(":") == 1]:
        raise OptionError(f"--allow-host takes a host's name alone, such as example.com, not {wrong[0]}")
    is_too_old = tuple(map(int, version("transformers").split(".")[:2])) < LEAST_TRANSFORMERS
    if is_too_old or not all(map(find_spec, ("fastapi", "uvicorn", "openai"))):
        raise VLMPruneError('serving needs the serve extra: in the checkout, run pip install ".[serve]"')
    plan, frames = plan_from(arguments, "auto"), frame_count(arguments.frames)
    if arguments.audit and plan is None:
        raise OptionError("--audit checks a plan against the unpruned model, and --method none is no plan")
    with _bound(arguments.host, arguments.port) as listening:  # a port in use should not wait for the weights
        chosen = ChosenModel(arguments)
        plan = plan and chosen.checkpoint.check(plan)
        from vlmprune.api import prune
        from vlmprune.serving.local.media import Media
        from vlmprune.serving.local.server import build_app, run

        model = chosen.load()
        if arguments.audit:  # this attaches the hooks that an audit needs, which no request must see change
            prune(model, "exact", processor=chosen.checkpoint.processor)
        if plan is not None:
            prune(model, plan.methods, processor=chosen.checkpoint.processor)
        hosts = [name.lower() for name in arguments.allow_host]
        media = Media(arguments.max_request_mb * 10**6, frames, hosts, folder and folder.resolve())
        app = build_app(model, chosen.checkpoint, arguments.model, media, arguments.audit)
        say(
            f"Serving {arguments.model} under {plan or 'no plan'} at http://{arguments.host}:{arguments.port}/v1"
        )
        run(app, listening)


def _bound(host: str, port: int) -> socket.socket:
    """It listens only once the server runs."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except (OSError, OverflowError) as error:
        bound.close()
        raise OptionError(f"cannot listen on {host}:{port}: {error}") from None
    return bound
