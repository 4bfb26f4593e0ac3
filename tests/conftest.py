import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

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


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch and transformers


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
