"""The promises through `average_`, with ranks in threads. test_horovod.py has 2 and 3 real ones."""

import pytest

from gradcomp.transports import run_in_threads
from tests.devices import TENSORS_ON
from tests.scenarios.promises import PROMISES
from tests.scenarios.world import METHODS, World


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize(
    ("promise", "name"),
    [(promise, name) for promise in PROMISES for name in METHODS if name not in promise.exempt],
)
def test_promise(promise, name, size):
    run_in_threads(size, lambda transport: promise(World(transport, TENSORS_ON), name))
