"""A stock image encoder, watched or with patches averaged. It shares no code with the package."""

from contextlib import ExitStack, contextmanager

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from support.tiny import batch, decoder_of, tiny_model

CALLS = []  # of the encoder's attention: the module, its keys and its weights


def _recorded(module, query, key, value, attention_mask, scaling, **_):
    mask = torch.zeros(1, 1) if attention_mask is None else attention_mask
    weights = (query @ key.mT * scaling + mask).softmax(dim=-1)
    is_real = mask.diagonal(dim1=-2, dim2=-1)[..., None] == 0  # padding is hidden even from itself
    CALLS.append((module, key, weights * is_real))
    return (weights @ value).transpose(1, 2).contiguous(), None


AttentionInterface.register("recorded", _recorded)
AttentionMaskInterface.register("recorded", eager_mask)


def stacks_of(model):
    """The layers of each vision transformer."""
    lists = [(name, x) for name, x in model.named_modules() if isinstance(x, torch.nn.ModuleList)]
    endings = ("encoder.layers", "encoder.layer", "transformer.layers", "blocks")
    return [x for name, x in lists if name.endswith(endings)]


def record_attention(model):
    for stack in stacks_of(model):
        for module in stack.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = "recorded"
    CALLS.clear()


def _projector(model):
    endings = ("multi_modal_projector", "modality_projection", "merger.mlp", "merger.linear_fc1")
    endings += ("merger.proj", "model.projector.linear_1", "embed_vision", "connector.ln_in")
    if hasattr(model.config, "spatial_merge_size"):  # its projector first merges the patches of a token
        endings = ("multi_modal_projector.linear_1", "vision_projection.linear_1")
    return next(module for name, module in model.named_modules() if name.endswith(endings))


class Sources:
    """Where each image token of a prompt with one kind of image comes from, found by gradients."""

    def __init__(self, request):
        model, outputs, found = tiny_model(request.variant, "eager").requires_grad_(False), {}, {}
        decoder_of(model).layers[0].register_forward_pre_hook(lambda _, args: found.update(embeds=args[0][0]))
        if not stacks_of(model):
            model(**batch(request))
            self.embeds, self.features, self.saliency = found["embeds"], None, None
            return
        record_attention(model)

        def keep_output(layer, args, output):
            outputs[layer] = output.detach().requires_grad_()
            return outputs[layer]

        for layer in (x for stack in stacks_of(model) for x in stack):
            layer.register_forward_hook(keep_output, prepend=True)
        _projector(model).register_forward_pre_hook(
            lambda _, args, named: found.update(features=(*args, *named.values())[0]), with_kwargs=True
        )
        with torch.enable_grad():
            model(**batch(request))
            self.embeds, features = found["embeds"].detach(), found["features"]
            tokens = found["embeds"][request.image_positions].square().sum(dim=1)
            gradients = torch.autograd.grad(
                tokens,
                [features, *outputs.values()],
                torch.eye(len(tokens)),
                is_grads_batched=True,
                allow_unused=True,
            )
        ((layer, used),) = [(x, g) for x, g in zip(outputs, gradients[1:], strict=True) if g is not None]
        self.patches = used.ne(0).any(dim=-1)  # [tokens, squares, patches], or [tokens, patches]

        rows = gradients[0].ne(0).any(dim=-1).flatten(1).double()
        self.features = (
            rows @ features.detach().flatten(0, -2).double() / rows.sum(1, keepdim=True).clamp(min=1)
        )
        calls = [weights.mean(dim=1) for module, _, weights in CALLS if module in list(layer.modules())]
        has_class_token = any("class_emb" in name or "cls_token" in name for name in model.state_dict())
        received = torch.cat([(x[:, 0] if has_class_token else x.sum(dim=1)).flatten() for x in calls])
        self.saliency = self.patches.flatten(1).double() @ received.detach().double()
        keys = torch.cat(
            [x.mean(dim=1).flatten(0, 1) for module, x, _ in CALLS if module in list(layer.modules())]
        )
        self.keys = self.patches.flatten(1).double() @ keys.detach().double()
        self.last_states, self.projector = outputs[layer].detach(), _projector(model)


@contextmanager
def averaging(model, regroup):
    """Before each encoder layer, the patches of a group take their mean, which is what merging them means.

    `regroup(layer, square, groups, keys)` returns a square's new groups, as lists of its patches.
    """
    record_attention(model)
    state = {}

    def enter(number, args, kwargs):
        hidden = (args[0] if args else kwargs["hidden_states"]).clone()
        if number == 0:
            state["groups"] = [[[i] for i in range(hidden.shape[1])] for _ in hidden]
        for square, groups in enumerate(state["groups"]):
            groups[:] = regroup(number, square, groups, CALLS[-1][1][square].mean(dim=0) if number else None)
            for group in groups:
                hidden[square, group] = hidden[square, group].mean(dim=0)
        return ((hidden, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": hidden})

    with ExitStack() as hooks:
        for stack in stacks_of(model):
            for number, layer in enumerate(stack):
                hook = lambda _, args, kwargs, number=number: enter(number, args, kwargs)  # noqa: E731
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def token_merging(rate):
    """The paper's bipartite matching, of `rate` pairs before each layer but the first."""

    def regroup(layer, square, groups, keys):
        if keys is None:
            return groups
        alone = len(keys) - int(len(keys) ** 0.5) ** 2
        first, second = [list(x) for x in groups[alone::2]], [list(x) for x in groups[alone + 1 :: 2]]
        likeness = torch.cosine_similarity(
            keys[[x[0] for x in first], None], keys[[x[0] for x in second]], dim=2
        )
        leaving = sorted(range(len(first)), key=lambda i: -likeness[i].max())[:rate]
        for i in leaving:
            second[likeness[i].argmax()] += first[i]
        staying = [x for i, x in enumerate(first) if i not in leaving]
        return sorted(groups[:alone] + staying + second)

    return regroup
