import gc
import math
import os
from zlib import crc32

import pytest
import torch
from hypothesis import HealthCheck, settings

from vlmprune.methods import METHODS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny tensors only lose by more


SLOW = ("newest_only", "weights", "packaging", "slow")  # the markers that --quick leaves out
QUICK_CASES = 4  # of each test


def pytest_addoption(parser):
    add = parser.addoption
    add("--each-value-once", action="store_true", help="run only cases that bring a new parameter value")
    add("--quick", action="store_true", help="run a few cases of each fast test, and each method and family")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--each-value-once"):  # a second transformers differs by family and by feature
        items[:] = _with_new_values([x for x in items if not x.get_closest_marker("newest_only")], _has_turn)
    elif config.getoption("--quick"):
        by_test = {}
        for item in (x for x in items if not any(map(x.get_closest_marker, SLOW))):
            by_test.setdefault(item.nodeid.partition("[")[0], []).append(item)
        few = [x for cases in by_test.values() for x in cases[:: math.ceil(len(cases) / QUICK_CASES)]]
        items[:] = few + _with_new_values(
            [x for x in items if x.get_closest_marker("matrix")], lambda *_: True
        )


def _with_new_values(items, has_turn):
    seen, kept = set(), []
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        values = {
            (item.nodeid.partition("[")[0], *x)
            for x in [("", ""), *((k, repr(v)) for k, v in parameters.items())]
        }
        if not values <= seen and has_turn(item.originalname, parameters.get("variant")):
            seen |= values
            kept.append(item)
    return kept


def _has_turn(test, variant):
    """A build meets every test, and the other variants take turns at them."""
    from support.zoo import VARIANTS, meets

    return variant not in VARIANTS or meets(variant, crc32(test.encode()) % 3, range(3), turns=3)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch and transformers


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def plain_4bit(monkeypatch):
    """Where a CPU has AVX-512 bf16, bitsandbytes takes a kernel for which tiny layers are too narrow."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


@pytest.fixture(autouse=True)
def only_our_methods():
    """What a test registers is forgotten after it."""
    yield
    for name in [name for name, method in METHODS.items() if not method.is_builtin]:
        del METHODS[name]
