"""The promises through `average_`, with ranks in threads. test_horovod.py runs them for real."""

import pytest

from gradcomp.transports import run_in_threads
from tests.scenarios.promises import PROMISES
from tests.scenarios.world import METHODS, World


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("promise", PROMISES, ids=lambda promise: promise.__name__)
def test_promise(promise, name, size):
    run_in_threads(size, lambda transport: promise(World(transport), name))
