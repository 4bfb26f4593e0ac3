"""The makers' newest release has no CPU kernels, so only the processor half runs on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.paths import ROOT
from support.served import VARIANTS, checkpoint, next_position, on_transformers, requests
from support.zoo import is_tiled

from vlmprune.serving.vllm.support import NEWEST


def test_the_processor_half():
    plan = {"method": "pixelprune+divprune", "keep": 0.3}
    asked = [
        (checkpoint(x), {**plan, "per": "tile" if is_tiled(x) else "image"}) for x in [*VARIANTS, "qwen3.5"]
    ]
    path = os.pathsep.join(map(str, [Path(sys.prefix, "newest"), ROOT / "tests"]))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("processor_half.py"), json.dumps(asked)],
        env=os.environ
        | {"PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu", "VLLM_CACHE_ROOT": f"{sys.prefix}/newest/cache"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    version, found = json.loads(done.stdout.splitlines()[-1])
    assert version.startswith("{}.{}.".format(*NEWEST))
    parts = requests(0)[0]
    assert found == [
        {
            "length": on_transformers(x, own, parts)[2],
            "next position": next_position(x, parts),
            "shares a hash": False,
        }
        for x, own in asked
    ]
