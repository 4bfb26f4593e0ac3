"""The plan that removes nothing."""

from dataclasses import dataclass

from vlmprune.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class Exact(Method):
    """Remove nothing, and save time only in ways that leave the stock model's answers unchanged.

    It checks several drafted tokens in one decoder pass, and keeps only those that the model would have
    written. Drafts come from the `prediction=` of `generate`, from the answer's own earlier text, and from
    tokens that a JSON Schema forces. It also encodes identical images and tiles only once within a call.

    In float32 on a CPU it uses faster kernels: tiles are encoded one at a time, and linear layers run through
    oneDNN at the sizes for which it times that as faster. After a few drafted passes, it keeps a second copy
    of the decoder's weights until the call ends, if they take 2 GiB or less.

    Greedy answers equal the stock model's, and sampled answers have the same distribution. However, a pass
    over several tokens rounds differently from a pass over one, as a batch does, so a near tie between two
    tokens can go the other way. That is very rare in float32, and common in 16-bit types.

    It has no options, and cannot be combined with another method.

    Example:
        ```python
        prune(model, "exact", processor=processor)
        model.generate(**inputs, prediction=page_text)
        ```
    """

    stage, sized_by, reads_question = "exact", "", False

    def __str__(self) -> str:
        return self.name
