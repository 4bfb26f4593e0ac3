"""The plan that travels with a model's weights: finding it in a folder or on the Hub, and writing it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from vlmprune.errors import OptionError, first_line

PLAN_FILE = "vlmprune.yaml"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def config_file(config: Any) -> Any:
    """The file that a `config=` stands for: itself, or the saved plan of a folder or a Hub id."""
    if not isinstance(config, str | os.PathLike) or not (_is_folder(config) or _is_hub_id(config)):
        return config
    if (found := find_saved_plan(os.fspath(config))) is None:
        what = "has no" if _is_folder(config) else "is no file, nor a model on the Hub that has a"
        raise OptionError(
            f"{os.fspath(config)} {what} {PLAN_FILE}, which a pruned model's save_pretrained writes"
        )
    return found


def find_saved_plan(model: str) -> str | None:
    """`model` is a folder or a Hub id."""
    if _is_folder(model):
        path = os.path.join(os.path.expanduser(model), PLAN_FILE)
        return path if os.path.lexists(path) else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(model, PLAN_FILE)
    except errors.GatedRepoError as error:
        raise OptionError(f"cannot read the saved plan of {model}: {first_line(error)}") from None
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None  # also when the Hub is out of reach and no plan was downloaded before
    except OSError as error:
        raise OptionError(f"cannot read the saved plan of {model}: {first_line(error)}") from None


def write_saved_plan(folder: str | os.PathLike[str], config: Mapping[str, Any]) -> None:
    header = "# The plan for these weights: vlmprune.prune(model, config=FOLDER_OR_HUB_ID) applies it.\n"
    Path(folder, PLAN_FILE).write_text(header + yaml.safe_dump(dict(config), sort_keys=False), "utf-8")


def _is_folder(path: str | os.PathLike[str]) -> bool:
    return os.path.isdir(os.path.expanduser(path))


def _is_hub_id(name: object) -> bool:
    return (
        isinstance(name, str)
        and HUB_ID.fullmatch(name) is not None
        and not name.lower().endswith((".yaml", ".yml", ".json"))
        and not os.path.exists(name)
    )
