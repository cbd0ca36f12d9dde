import pytest
import torch

pytest.register_assert_rewrite("tests.scenarios")
torch.set_num_threads(1)  # ranks in threads would each start a pool
