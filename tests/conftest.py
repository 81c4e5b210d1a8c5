import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    if "STRUCTEG_DATA" not in os.environ:
        pytest.skip("STRUCTEG_DATA is not set")
    return Path(os.environ["STRUCTEG_DATA"]).resolve()
