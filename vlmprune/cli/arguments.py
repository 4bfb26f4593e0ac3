"""Arguments that commands share."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from vlmprune.errors import OptionError, suggestion
from vlmprune.io.video import DEFAULT_FRAMES
from vlmprune.methods import ALIASES, METHODS
from vlmprune.options import parse_value
from vlmprune.plan import Plan, make_plan

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEVICE_MAP_HELP = "auto, to spread a large model over GPUs, memory and disk"
OPTION_PREFIX = "option:"


class Parser(argparse.ArgumentParser):
    """Fails in one line, and never takes a misspelt flag for an abbreviation."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise OptionError(message)

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        parsed, rest = super().parse_known_args(args, namespace)
        if flag := next((word.partition("=")[0] for word in rest if word.startswith("-")), None):
            known = [name for name in self._option_string_actions if "." in flag or "." not in name]
            self.error(f"unknown option {flag!r}; {suggestion(flag, known)}")
        if rest and "images" in parsed:  # images named on both sides of a flag
            parsed.images, rest = [*parsed.images, *rest], []
        return parsed, rest


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:1, mps (default: the best found)")
    parser.add_argument(
        "--dtype", default="auto", help="float32, float16, bfloat16 (default: the device's best)"
    )


def add_model_arguments(parser: argparse.ArgumentParser, model_name: str = "--model") -> None:
    add = parser.add_argument
    optional: dict[str, Any] = {} if model_name.startswith("-") else {"nargs": "?"}
    add(
        model_name,
        metavar="ID",
        default=DEFAULT_MODEL,
        help="a Hub name or a folder (default: %(default)s)",
        **optional,
    )
    add(
        "--longest-edge",
        type=positive,
        metavar="PX",
        help="what SmolVLM and Qwen scale images to (default: their own, but less without --model)",
    )
    add_device_arguments(parser)
    add("--device-map", metavar="MAP", help=DEVICE_MAP_HELP)


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("images", nargs="*", metavar="IMAGE", help="image or video files (default: a bundled photograph)")
    add(
        "--prompt",
        metavar="TEXT",
        default="Describe this image in one sentence.",
        help="default: %(default)s",
    )
    add("--frames", type=positive, metavar="N", help=f"taken from each video (default: {DEFAULT_FRAMES})")


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", metavar="M", help="a method, or several joined by + (default: fastv)")
    parser.add_argument("--config", metavar="YAML", help="a plan's file, instead of --method")
    add_option_arguments(parser)


def add_option_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "method options",
        "`vlmprune methods` lists the defaults. Where two methods have one, write --window.positions.",
    )
    owners: dict[str, list[str]] = {}
    descriptions: dict[str, str] = {}
    for name, method in METHODS.items():
        for field in fields(method):
            owners.setdefault(field.name, []).append(name)
            descriptions.setdefault(field.name, field.metadata["help"])

    def add(flag: str, description: str) -> None:
        dest = OPTION_PREFIX + flag
        group.add_argument(f"--{flag}", dest=dest, metavar="X", default=argparse.SUPPRESS, help=description)

    for option, names in owners.items():
        add(option, f"{descriptions[option]} ({', '.join(names)})")
        for name in names + [alias for alias, target in ALIASES.items() if target in names]:
            add(f"{name}.{option}", argparse.SUPPRESS)


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        key.removeprefix(OPTION_PREFIX): parse_value(value)
        for key, value in vars(arguments).items()
        if key.startswith(OPTION_PREFIX)
    }


def plan_from(arguments: argparse.Namespace) -> Plan:
    method = "fastv" if arguments.method is None and arguments.config is None else arguments.method
    return make_plan(method, arguments.config, options_from(arguments))
