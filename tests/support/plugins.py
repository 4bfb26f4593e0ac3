"""The example methods of the docs."""

import re

from support.paths import ROOT


def programs(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


EXAMPLES = dict(zip(["fold", "salient", "keynorm"], programs("docs/custom-methods.md"), strict=True))
