"""The promises through `average_`, with ranks in threads. test_horovod.py has 2 and 3 real ones."""

import pytest

from gradcomp.transports import run_in_threads
from tests.devices import TENSORS_ON
from tests.scenarios.launched import AMONG_MANY
from tests.scenarios.promises import PROMISES
from tests.scenarios.world import METHODS, World

CASES = [(promise, name) for promise in PROMISES for name in METHODS if name not in promise.exempt]


# Quantizers gather at 3 ranks, as they do at the 2 of a real launch, and are sharded at 5.
@pytest.mark.parametrize(
    ("promise", "name", "size"),
    [(*case, size) for case in CASES for size in (3, 5) if size == 5 or case[0] in AMONG_MANY],
)
def test_promise(promise, name, size):
    run_in_threads(size, lambda transport: promise(World(transport, TENSORS_ON), name))
