"""The example methods of the docs, by name."""

from support.pages import blocks

EXAMPLES = {
    title.removesuffix(".py"): text for _, title, text in blocks("docs/guides/write-a-method.md") if title
}
