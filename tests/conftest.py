import pytest
import torch

pytest.register_assert_rewrite("tests.kernels", "tests.scenarios")
torch.set_num_threads(1)  # ranks in threads would each start a pool


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
