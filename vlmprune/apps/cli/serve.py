"""`vlmprune serve`"""

import argparse
import socket
from functools import partial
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


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="MODEL", help="The model to serve. This is another way to give --model.")
    add_model_arguments(parser)
    add_plan_arguments(parser, "the model's saved plan, or else exact; with --keep, auto; none is stock")
    add(
        "--host",
        default="127.0.0.1",
        help="The address to listen on. By default only this machine can connect. The server has no login, "
        "so put a proxy in front of one that others can reach.",
    )
    number = partial(add, type=positive, metavar="N")
    number("--port", default=8000, help="The port to listen on (default: %(default)s).")
    number(
        "--max-batch",
        default=16,
        help="The most answers that are decoded together (default: %(default)s). In 16-bit types batching "
        "changes the rounding, which 1 avoids.",
    )
    number(
        "--max-queue",
        default=128,
        help="The most requests that may wait beside a full batch. Further ones get status 503 with a "
        "Retry-After header (default: %(default)s).",
    )
    number(
        "--cache-mb",
        help="The megabytes that the KV caches of running requests may take. Other requests wait, and only "
        "the oldest may grow past it (default: half of the memory that is free once the model has loaded).",
    )
    number(
        "--reuse-mb",
        type=_megabytes,
        help="The megabytes of image features and KV caches that are kept for later requests; 0 keeps none "
        "(default: an eighth of the free memory, and at most 512 without a CUDA GPU).",
    )
    number(
        "--max-request-mb",
        default=32,
        help="The largest request body in megabytes, and the most that the files which it names may total. "
        "A larger body gets status 413 (default: %(default)s).",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="Let requests name URLs on this host. Repeat it for each host. "
        "Redirects are held to the same list.",
    )
    add(
        "--allow-folder",
        type=local_path,
        metavar="DIR",
        help="Let requests name files in this folder. Links that leave the folder are refused.",
    )
    number(
        "--frames", default=DEFAULT_FRAMES, help="The frames taken from each video (default: %(default)s)."
    )
    add_audit_argument(add)
    parser.set_defaults(model=None)


def _megabytes(text: str) -> int:
    return 0 if text == "0" else positive(text)


def main(arguments: argparse.Namespace) -> None:
    if arguments.name and arguments.model:
        raise OptionError("name the model once")
    arguments.model, folder = arguments.name or arguments.model or DEFAULT_MODEL, arguments.allow_folder
    if folder is not None and not folder.is_dir():
        raise OptionError(f"--allow-folder {folder} is not a folder")
    if wrong := [x for x in arguments.allow_host if "/" in x or x.count(":") == 1]:
        raise OptionError(f"--allow-host takes a host's name alone, such as example.com, not {wrong[0]}")
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise VLMPruneError('serving needs the serve extra: in the checkout, run pip install ".[serve]"')
    plan, frames = plan_from(arguments, "auto"), frame_count(arguments.frames)
    if arguments.audit and plan is None:
        raise OptionError("--audit checks a plan against the unpruned model, and --method none is no plan")
    with _bound(arguments.host, arguments.port) as listening:  # a port in use should not wait for the weights
        chosen = ChosenModel(arguments)
        plan = plan and chosen.checkpoint.check(plan)
        from vlmprune.serving.local.connections import run
        from vlmprune.serving.local.media import Media
        from vlmprune.serving.local.server import server_for

        hosts = [name.lower() for name in arguments.allow_host]
        media = Media(arguments.max_request_mb * 10**6, frames, hosts, folder and folder.resolve())
        options = {
            x: getattr(arguments, x) for x in ("audit", "max_batch", "max_queue", "cache_mb", "reuse_mb")
        }
        app = server_for(chosen.load(), chosen.checkpoint.processor, plan, arguments.model, media, **options)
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
