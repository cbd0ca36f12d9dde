import json
import sys

import pytest
import torch

import gradcomp
from gradcomp.transports import run_in_threads
from tests.launch import ISOLATED, run
from tests.scenarios.world import METHODS, SHAPES, World, assert_same, build, noise

STEPS = range(3)


def results(size, make, gradients_of):
    def work(transport):
        exchange = World(transport).link(make(), None)
        return [exchange(gradients_of(transport.rank, step)) for step in STEPS]

    first, *others = run_in_threads(size, work)
    assert_same(others, [first] * len(others))
    return first


def gradients(rank, step):
    return noise(SHAPES, rank, step)


@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.parametrize("name", [name for name in METHODS if name != "Auto"])
def test_nodes_act_as_the_inner_methods_ranks(name, size):
    count = -(-size // 2)

    def of_node(node, step):
        ranks = [gradients(rank, step) for rank in range(size) if rank // 2 == node]
        return [sum(tensor * (count / size) for tensor in each) for each in zip(*ranks)]

    def hierarchical():
        return gradcomp.Hierarchical(build(name), ranks_per_node=2, bucket_bytes=50_000)

    expected = results(count, lambda: build(name), of_node)
    torch.testing.assert_close(results(size, hierarchical, gradients), expected)


def test_one_node_is_dense_and_nodes_of_one_are_the_inner_method():
    for ranks_per_node, alike in ((None, gradcomp.Dense), (1, gradcomp.TopK)):
        actual = results(
            3,
            lambda n=ranks_per_node: gradcomp.Hierarchical(gradcomp.TopK(), ranks_per_node=n),
            gradients,
        )
        assert_same(actual, results(3, alike, gradients))


def test_votes_keep_their_size_in_float16_on_unequal_nodes():
    def make():
        return gradcomp.Hierarchical(gradcomp.SignSGD(), ranks_per_node=2)

    for (result,) in results(3, make, lambda *_: [torch.full((100,), 60_000.0).half()]):
        assert (result == 1).all()


def test_only_a_nodes_first_rank_sends_to_other_nodes():
    def work(transport):
        method = gradcomp.Hierarchical(gradcomp.TopK(), ranks_per_node=2)
        gradcomp.average_(noise([(1000, 1000)], transport.rank), method, transport)
        return round(method.stats().wire_bytes, -4), round(method.stats().ratio)

    assert run_in_threads(4, work) == [(50_000, 79), (0, 79)] * 2


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="Hierarchical takes methods"):
        gradcomp.Hierarchical(gradcomp.DGC)
    with pytest.raises(ValueError, match="give scaler= to Hierarchical"):
        gradcomp.Hierarchical(gradcomp.DGC(scaler=False))
    with pytest.raises(ValueError, match="ranks_per_node"):
        gradcomp.Hierarchical(gradcomp.DGC(), ranks_per_node=0)


def test_namespaces_are_nodes_on_every_transport(tmp_path):
    status, output = run([*ISOLATED, sys.executable, "-m", "tests.scenarios.nodes", tmp_path], 200)
    assert status == 0, output
    found = json.loads(output.split("traffic ")[1].splitlines()[0])
    assert list(found) == ["MPI", "TorchDistributed", "Horovod"]
    for name, (reported, counted, gradient_bytes) in found.items():
        assert 0.99 * reported <= counted <= 1.1 * reported < gradient_bytes / 4, name
