"""The functions that users call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import nn

from vlmprune.engine.attention.formats import mask_format
from vlmprune.engine.attention.scores import Attention
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.hf.attach import clear_plan, current_plan, set_plan
from vlmprune.engine.hf.embeddings import identify_tokens
from vlmprune.engine.hf.hooks import LOCK
from vlmprune.engine.hf.saving import Saving
from vlmprune.engine.hf.scope import setting
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.kv.workspace import Workspace
from vlmprune.engine.passes import OBSERVER
from vlmprune.engine.reporting.log import report_log
from vlmprune.errors import InputError, UnsupportedError, VLMPruneError
from vlmprune.models import Family, family_of
from vlmprune.models.decoders import check_decoder
from vlmprune.models.layers import describe_layers
from vlmprune.plan.cuts import place_cuts
from vlmprune.plan.plan import ConfigPath, MethodSpec, Plan, make_plan
from vlmprune.report import Report

Model = TypeVar("Model", bound=nn.Module)
BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "mm_token_type_ids")


def prune(
    model: Model,
    method: MethodSpec | None = None,
    *,
    config: ConfigPath | None = None,
    processor: Any = None,
    **options: Any,
) -> Model:
    """Make a model follow a plan from now on. The model is changed in place, and its weights are not.

    A second call replaces the plan. If the plan is refused, the model is left as it was. A request keeps the
    plan that it started with, and threads do not disturb one another. In a server, call `prune` before taking
    requests, because a stock `generate` that is running when the first plan is attached fails.

    Args:
        model: A transformers model of a supported family. It may be wrapped by PEFT, `torch.compile` or
            `DistributedDataParallel`. For a pipeline, pass its `.model`.
        method: A method's name, several names joined by `+`, a method object, or a list of those. Give either
            this or `config`.
        config: The path of a YAML config file, or a folder or Hub id that holds a saved plan.
        processor: The model's processor. It is needed only for a `prediction` that is given as text.
        **options: Options of the methods, which override those in `config`. Each goes to the method that has
            it. If two methods share a name, qualify it, as in `**{"window.positions": "compact"}`.

    Returns:
        The same model.

    Raises:
        VLMPruneError: If the model is not supported, or the plan is not valid for it.

    Example:
        ```python
        prune(model, "auto")
        prune(model, "fastv+snapkv", k=2, keep=0.25, budget=256)
        prune(model, [FastV(k=2), SnapKV(budget=256)])
        ```

    **Extra keywords.** A pruned model's calls take these:

    - `generate(prediction=...)` is text that the answer is expected to resemble. The model checks several of
      its tokens in each pass, which saves time and does not change the plan's answer. Give one string for all
      rows, or a list with a string, a list of token ids or `None` for each row. An entry may have a million
      characters or ids. If the call cannot use it, as with beam search or a cache method with
      `decode="bounded"`, a note in the report says why.
    - `generate(pruning=...)` and `forward(pruning=...)` set the plan for that call alone. Give anything that
      `method` takes, a dict of the arguments of `prune`, or `False` for the stock model.
    - `forward(answer_mask=...)` marks the answer's tokens in a training batch that has no `labels`.

    **Config files.** A config has a `method`, that method's options, and optionally `version: 1`. A number
    may be quoted, and is read as on a command line, so `010` is 10. A config never imports a method of your
    own, so register that first.

    ```yaml
    version: 1
    method: fastv+window
    k: 2
    budget: 256
    window.positions: compact
    ```

    **Saved plans.** A pruned model's `save_pretrained` and `push_to_hub` also write `vlmprune.yaml`. This is
    a config with every option written out, and with `auto` replaced by what it chose. The other files are
    unchanged, so the weights still load without vlmprune. If a method is not registered, no plan is saved and
    a warning says so. Saving an unpruned model leaves an earlier plan in the folder as it is.

    **Inputs.** Images may come as pixels, as features that were encoded in advance, or already inside
    `inputs_embeds`. The last two need the processor's sizes or grids as well, and are refused by methods that
    change or read the encoder. Features inside `inputs_embeds` also need `input_ids`, to show where they are.
    Within `generate`, a forward pass on other inputs, as in guidance, is pruned as it would be alone, and
    does not change the report.

    **Outputs.** Logits and hidden states keep the length of the input, and mean nothing at dropped positions.
    Attention weights have zeros for the tokens that a layer lacks.

    **The cache** that a call returns is a transformers `Cache`, with these differences:

    - `get_seq_length()` counts the tokens seen, which may be more than those stored.
    - `layers[i].keys` and `.values` are `[batch, kv_heads, stored, head_dim]`, in any slot order, and
      `layers[i].positions` gives each slot's position in its row, or -1 for padding. Keys and values can be
      offloaded, or replaced by tensors of the same shape, except under `kivi`, where they are copies.
    - `report` is the report of its request, and `fork()` returns an independent copy.
    - To continue, pass it with the whole conversation, and with either the new images or all of them. If it
      does not match the start of that prompt, `generate` warns, empties it and runs the whole prompt.
    - `crop` is exact over an answer or over whole turns. It warns if the cropped tokens helped to choose what
      was kept. It cannot go back into a pruned image, or past an eviction or an entry that has left a sliding
      window, so `fork()` the cache at such a point instead.

    **Compiled decoding.** Under `generate(compile_config=...)`, each decoding step runs as one graph.
    Prefill, and the steps before a bounded cache is full, are not compiled. The cache decodes in memory that
    stays with the model until `unprune`, and is copied out when `generate` returns. Unless `budget` is a
    count, its width is rounded up to 64, 80, 96, 112, 128, 160 and so on. A graph is recorded for each batch
    size and set of widths, and again after a request that is larger than any before. Beam search, or reading
    the cache between steps, copies it at every step. This has been tested only on a CPU. `torch.compile`
    around a pruned `forward` runs it uncompiled, with a warning.
    """
    plan = make_plan(method, config, options)
    inner = _inner(model)
    family = family_of(inner)(inner, processor)
    decoder = family.decoder
    check_decoder(decoder)
    plan = plan.fitted(type(family), len(decoder.layers), family.config)
    place_cuts(plan.tokens, describe_layers(decoder))
    mask_format(decoder.config._attn_implementation)
    _set(model, plan, family)
    return model


def unprune(model: Model) -> Model:
    """Remove the plan, so that the model's results are again identical to the stock model's.

    Requests that are already running finish under their plan.

    Args:
        model: A model, whether it is pruned or not.

    Returns:
        The same model.
    """
    _clear(model)
    Workspace.release(model)
    return model


@contextmanager
def pruned(model: Model, method: MethodSpec | None = None, **arguments: Any) -> Iterator[Model]:
    """Prune a model for the length of a `with` block, and then restore its earlier plan, if any.

    Args:
        model: The model to prune.
        method: The method or methods, as for `prune`. Give either this or `config=`.
        **arguments: The other arguments of `prune`.

    Yields:
        The same model.

    Example:
        ```python
        with pruned(model, "fastv", keep=0.25):
            output = model.generate(**inputs)
        ```
    """
    before = current_plan(_inner(model))
    prune(model, method, **arguments)
    try:
        yield model
    finally:
        if before is None:
            _clear(model)
        else:
            _set(model, *before)


def last_report(model: nn.Module) -> Report:
    """Get the report of this thread's last pruned request, or the model's last if this thread made none.

    Args:
        model: A model that has run under a plan.

    Returns:
        The report. Print it for a summary.
    """
    report = report_log(_inner(model)).last()
    if report is None:
        raise VLMPruneError("there is no report yet: call prune(model, ...), and then run the model")
    return report


def image_prefix(model: nn.Module, **inputs: Any) -> PrunedCache:
    """Run a prompt up to the end of its last image, so that several questions can share that work.

    The prefix is pruned without seeing any question. That changes what is kept by methods that rely on the
    question, such as `fastv` and `snapkv`.

    Args:
        model: A pruned model.
        **inputs: The processor's output for one prompt, including its `input_ids`.

    Returns:
        The prefix's cache. Give each question its own `fork()` of it.

    Example:
        ```python
        prefix = image_prefix(model, **prompts[0])
        for inputs in prompts:
            model.generate(**inputs, cache=prefix.fork())  # past_key_values= before transformers 5.24
        ```
    """
    current = current_plan(_inner(model))
    if current is None:
        raise VLMPruneError("image_prefix needs a plan: call prune(model, ...) first")
    family = current[1]
    identified = identify_tokens(family, inputs)
    ids = identified.get("input_ids")
    if ids is None or len(ids) != 1:
        raise InputError("image_prefix takes the processor's output for one prompt, with its input_ids")
    if not (end := family.prefix_length(identified)):
        raise InputError("this prompt holds no image to make a prefix of")
    return prompt_prefix(model, inputs, end)


def prompt_prefix(model: nn.Module, inputs: Mapping[str, Any], end: int) -> PrunedCache:
    """The cache of the first `end` tokens of one prompt, which must include all of its images."""
    inputs = {name: x[:, :end] if name in BY_TOKEN and x is not None else x for name, x in inputs.items()}
    if "logits_to_keep" in signature(_inner(model).forward).parameters:
        inputs["logits_to_keep"] = 1
    with torch.no_grad():
        cache: PrunedCache = model(**inputs, use_cache=True, return_dict=True)[CACHE_KEYWORD]
    return cache


def observing(observer: Callable[[Attention], None]) -> AbstractContextManager[None]:
    """Within this block, `observer` is shown the attention of each layer in each pruned forward."""
    return setting(OBSERVER, observer)


def _set(model: nn.Module, plan: Plan, family: Family) -> None:
    with LOCK:
        set_plan(plan, family)
        for module in _nested(model):
            if hasattr(type(module), "save_pretrained") and Saving.on(module) is None:
                Saving(module, plan_of)


def _clear(model: nn.Module) -> None:
    with LOCK:
        clear_plan(_inner(model))
        for saving in filter(None, map(Saving.on, _nested(model))):
            saving.remove()


def plan_of(model: nn.Module) -> Plan | None:
    current = current_plan(_inner(model))
    return None if current is None else current[0]


def _inner(model: Any) -> nn.Module:
    return _nested(model)[-1]


def _nested(model: Any) -> list[nn.Module]:
    """Any wrappers of PEFT, torch.compile or DistributedDataParallel, and then the transformers model."""
    if not isinstance(model, nn.Module):
        raise UnsupportedError(f"expected a model, not a {type(model).__name__}; a pipeline's is its .model")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return [model, *_nested(model.module)]
    if "_orig_mod" in model._modules:
        return [model, *_nested(model._orig_mod)]
    get_base_model = getattr(type(model), "get_base_model", None)
    return [model] if get_base_model is None else [model, *_nested(get_base_model(model))]
