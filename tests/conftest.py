import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
os.environ["TQDM_DISABLE"] = "1"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
