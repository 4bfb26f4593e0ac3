"""Arguments that commands share."""

import argparse
import os
import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from vlmprune.apps.cli.output import quiet_libraries
from vlmprune.errors import OptionError, suggestion
from vlmprune.io.documents import DEFAULT_DPI, page_ranges, resolution
from vlmprune.io.load_options import LoadOptions
from vlmprune.io.video import DEFAULT_FRAMES
from vlmprune.plan.options import parse_value
from vlmprune.requirements import check_transformers

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_PROMPT = "Describe this image in one sentence."
MODEL_HELP = f"Load the model from this Hub id or local folder. The default is {DEFAULT_MODEL}."
DEVICE_HELP = "Run on this device, such as cpu, cuda, cuda:1 or mps. The default is the best one available."
DEVICE_MAP_HELP = "Pass auto to spread a model that is too large for one GPU over GPUs, main memory and disk."
DTYPE_HELP = (
    "Compute in float32, float16 or bfloat16. The default is float32 on a CPU. On an accelerator "
    "it is the checkpoint's own 16-bit type if the device is fast in it, and otherwise the "
    "device's best 16-bit type."
)
FRAMES_HELP = f"Take this many evenly spaced frames from each video. The default is {DEFAULT_FRAMES}."
JSON_HELP = "Print the result as one JSON object instead of text."
OPTION_PREFIX = "option:"
# For --help, which must not wait for the methods to import torch. A test keeps this equal to their options.
OPTION_NAMES = (
    "bits blank budget contextual decode effort features first group head_weights image_pivots important k "
    "keep kernel layer_shares merge patches per photo_keep photo_tiles pooling positions query r read "
    "recent relevance repeats resolution saliency schedule second seed sinks text_pivots text_temperature "
    "tolerance variant window"
)


class ParagraphFormatter(argparse.HelpFormatter):
    """Wraps a description or an epilog, and keeps its paragraphs and Markdown list items apart."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        def fill(item: str) -> str:
            hanging = indent + "  " * item.startswith("- ")
            words = " ".join(item.split())
            return textwrap.fill(
                words, width, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
            )

        paragraphs = text.strip().split("\n\n")
        return "\n\n".join("\n".join(map(fill, re.split(r"\n(?=- )", x))) for x in paragraphs)


class Parser(argparse.ArgumentParser):
    """Fails in one line, and never takes a misspelt flag for an abbreviation."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=ParagraphFormatter, **settings)
        self.takes_method_options = False

    def error(self, message: str) -> NoReturn:
        raise OptionError(message)

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        if "--plugin" in self._option_string_actions:
            self._load_plugins(args or ())
        if self.takes_method_options and any(word.startswith("--") for word in self._unknown(args or ())):
            self._add_method_options()
        parsed, rest = super().parse_known_args(args, namespace)
        if flag := next((word.partition("=")[0] for word in rest if word.startswith("-")), None):
            known = [name for name in self._option_string_actions if "." in flag or "." not in name]
            self.error(f"unknown option {flag!r}; {suggestion(flag, known)}")
        if rest and "images" in parsed:  # images named on both sides of a flag
            parsed.images, rest = [*parsed.images, *rest], []
        return parsed, rest

    def _load_plugins(self, words: Sequence[str]) -> None:
        """Load the plug-ins before parsing, because the options of their methods become flags too."""
        early = Parser(add_help=False)
        add_plugin_argument(early)
        for file in argparse.ArgumentParser.parse_known_args(early, words)[0].plugin:
            check_transformers()
            quiet_libraries()
            from vlmprune.plan.plugins import load_plugin

            load_plugin(file)

    def _unknown(self, words: Sequence[str]) -> list[str]:
        return [word for word in words if word.partition("=")[0] not in self._option_string_actions]

    def _add_method_options(self) -> None:
        from vlmprune.methods import ALIASES, METHODS
        from vlmprune.plan.plugins import known_methods

        names = {**{name: name for name in known_methods()}, **ALIASES}
        options = [(name, option) for name, target in names.items() for option in METHODS[target]().options()]
        for flag in dict.fromkeys(x for name, option in options for x in (option, f"{name}.{option}")):
            if f"--{flag}" not in self._option_string_actions:  # a command's own flag comes first
                hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
                self.add_argument(f"--{flag}", dest=OPTION_PREFIX + flag, **hidden)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def local_path(text: str) -> Path:
    """A shell leaves `~` as it is in quotes, and after `--out=`."""
    return Path(os.path.expanduser(text))


def _checked(check: Callable[[Any], object]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            check(parse_value(text))
        except OptionError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return parse_value(text)

    return parse


def add_document_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--pages",
        type=_checked(page_ranges),
        metavar="RANGE",
        help="Use only these pages of each PDF, TIFF or HEIC file, as in 1-3,7,10-. To choose the pages of "
        "one file, name it as report.pdf#page=2-3. By default all pages are used.",
    )
    add(
        "--dpi",
        type=_checked(resolution),
        metavar="N",
        help=f"Render PDF pages at this resolution. The default is {DEFAULT_DPI}, or less for a very large "
        "page.",
    )


def add_encoding_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="Read the question file in this text encoding, such as cp1251. By default it is detected.",
    )


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help=DEVICE_HELP)
    parser.add_argument("--dtype", default="auto", help=DTYPE_HELP)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID", default=DEFAULT_MODEL, help=MODEL_HELP)
    add(
        "--longest-edge",
        type=positive,
        metavar="PX",
        help="Scale images so that their longer side has this many pixels, if the model's image size can "
        "be set. The default is the model's own size, except that SmolVLM-256M gets 1024, or "
        "512 for video.",
    )
    add_device_arguments(parser)
    add("--device-map", metavar="MAP", help=DEVICE_MAP_HELP)
    add_load_arguments(parser)


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    """Each is None unless it is given, so that it overrides no config."""
    forms: dict[object, dict[str, Any]] = {
        "bool": {"action": "store_true", "default": None},
        "int | None": {"type": positive, "metavar": "N"},
        "str | None": {"metavar": "NAME"},
    }
    for option in fields(LoadOptions):
        flag = f"--{option.name.replace('_', '-')}"
        parser.add_argument(flag, help=option.metadata["help"], **forms[option.type])


def add_request_arguments(parser: argparse.ArgumentParser, repeats_prompt: bool = False) -> None:
    add = parser.add_argument
    add(
        "images",
        nargs="*",
        metavar="FILE",
        help="Name the images, PDFs or videos to ask about. The default is a bundled photograph.",
    )
    add(
        "--prompt",
        metavar="TEXT",
        action="append" if repeats_prompt else "store",
        help="Ask this about the files. By default, a page reader such as Granite Docling gets the "
        f"prompt from its model card, and any other model gets the prompt {DEFAULT_PROMPT!r}"
        + " With --each, you can repeat this option to ask several questions."
        * repeats_prompt,
    )
    add("--frames", type=positive, metavar="N", help=FRAMES_HELP)
    add_document_arguments(parser)


def add_plan_arguments(parser: Parser, default: str) -> None:
    """`default` completes the sentence "The default is ..."."""
    parser.add_argument(
        "--method",
        metavar="M",
        help="Apply this method, or several joined by +, as in novel+kivi. `vlmprune methods` lists them, "
        f"and none means the unmodified model. The default is {default}.",
    )
    add_config_argument(parser)
    add_option_arguments(parser)


def add_audit_argument(add: Callable[..., object]) -> None:
    add(
        "--audit",
        type=_share,
        default=0.0,
        metavar="SHARE",
        help="Answer this share of the questions again with the unpruned model, and count the answers that "
        "differ. For example, 0.05 checks one in twenty, and 1 checks all.",
    )


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return share
    raise argparse.ArgumentTypeError(f"must be a share from 0 to 1, such as 0.05 or 5%, not {text!r}")


def add_config_argument(parser: Parser) -> None:
    parser.add_argument(
        "--config",
        metavar="PLAN",
        help="Read the methods and their options from this YAML file, or from a model folder or Hub id in "
        "which `vlmprune save` has stored them.",
    )


def add_plugin_argument(parser: Parser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py",
        help="Run this Python file first, so that the methods that it registers can be used.",
    )


def add_option_arguments(parser: Parser) -> None:
    add_plugin_argument(parser)
    parser.takes_method_options = True
    parser.add_argument_group(
        "method options",
        "Each option of a method is also a flag, as in `--method fastv --keep 0.25`. `vlmprune methods` "
        "describes them. If two of the chosen methods have the same option, put the method's name first, as "
        "in `--window.positions`.\n\n"
        f"The flags are {', '.join(f'`--{name}`' for name in OPTION_NAMES.split())}.",
    )


def options_from(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        key.removeprefix(OPTION_PREFIX): parse_value(value)
        for key, value in vars(arguments).items()
        if key.startswith(OPTION_PREFIX)
    }
