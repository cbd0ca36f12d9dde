"""What `average_` accepts, and how it finds a transport and a scaler."""

import gc
import subprocess
import sys

import pytest
import torch

from gradcomp import DGC, Dense, TopK, average_, transports
from gradcomp.transports import run_in_threads
from tests.scenarios.world import assert_same, local_state, noise


def top_one(**options):
    return TopK(0.01, min_numel=0, **options)


def test_state_follows_a_dicts_keys_through_changes_of_order_and_content():
    method = top_one()
    average_({"a": torch.tensor([1.0, 2]), "b": torch.tensor([4.0, 3])}, method)
    average_({"c": torch.ones(2)}, method)
    saved = method.state_dict()
    resumed = top_one()
    resumed.load_state_dict(saved)
    for each in (method, resumed):
        tensors = {"b": torch.zeros(2), "a": torch.zeros(2)}
        average_(tensors, each)
        assert_same(tensors, {"a": torch.tensor([1.0, 0]), "b": torch.tensor([0.0, 3])})


def test_it_takes_a_lone_tensor_a_generator_parameters_and_nothing():
    matrix, parameter = torch.tensor([[1.0, 2], [4, 3]]), torch.nn.Parameter(torch.tensor([1.0, 2]))
    average_(matrix, top_one())
    average_(iter([parameter]), top_one())
    method = top_one()
    average_([], method)
    assert (matrix.tolist(), parameter.tolist()) == ([[0, 0], [4, 0]], [0, 2])
    assert method.stats().steps == 1


def test_views_and_repeats_are_averaged_in_place_and_once():
    def work(transport):
        whole = torch.full((4, 6), float(transport.rank))
        twice = whole[0]
        average_([whole[1:, ::2], twice, twice], Dense(), transport)
        return whole

    expected = torch.zeros(4, 6)
    expected[0] = expected[1:, ::2] = 0.5
    assert_same(run_in_threads(2, work)[0], expected)


def test_a_sparse_tensor_stays_sparse():
    def work(transport):
        tensor = torch.eye(3)[transport.rank].mul(3).diag()
        tensor = tensor if transport.rank == 0 else tensor.to_sparse(transport.rank)
        average_([tensor], Dense(), transport)
        assert tensor.is_sparse == (transport.rank > 0)
        return tensor.to_dense()

    assert_same(run_in_threads(3, work), [torch.eye(3)] * 3)


def test_autograd_notices_the_write():
    factor = torch.ones(3)
    loss = (torch.ones(3, requires_grad=True) * factor).sum()
    average_([factor], top_one())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_may_come_and_go():
    method = top_one()
    with torch.inference_mode():
        average_([torch.tensor([1.0, 2])], method)
    tensor = torch.zeros(2)
    average_([tensor], method)
    assert tensor.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("tensors", "error", "cause"),
    [
        ([torch.ones(2), None], TypeError, "'1' is NoneType.*pass zeros"),
        ({"n": torch.ones(2, dtype=torch.int64)}, TypeError, "'n' is torch.int64"),
        ([torch.ones(2, dtype=torch.complex64)], TypeError, "complex64"),
        ({1: torch.ones(1), "1": torch.ones(1)}, ValueError, "two keys"),
        ([torch.ones(1).expand(2**31)], ValueError, "the limit is"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(tensors, error, cause):
    method = top_one()
    average_([torch.tensor([1.0, 2])], method)
    with pytest.raises(error, match=cause):
        average_(tensors, method)
    tensor = torch.zeros(2)
    average_([tensor], method)
    assert tensor.tolist() == [1, 0]


def test_a_class_or_a_name_is_not_a_method_or_a_transport():
    with pytest.raises(TypeError, match=r"gradcomp\.DGC\(\)"):
        average_([], DGC)
    with pytest.raises(TypeError, match="transport"):
        average_([], DGC(), "horovod")


def test_a_later_change_on_one_rank_raises_on_all_and_leaves_the_tensors():
    def work(transport):
        method = top_one()
        average_([torch.ones(4)], method, transport)
        before = local_state(method)
        tensor = torch.ones(4 + transport.rank)
        with pytest.raises(ValueError, match=r"rank 1, '0' has shape \(5,\), but its state"):
            average_([tensor], method, transport)
        assert (tensor == 1).all()
        method.density = 0.5 if transport.rank else 0.25
        with pytest.raises(ValueError, match=r"density is 0\.25 on rank 0, but 0\.5"):
            average_([torch.ones(4)], method, transport)
        assert_same(local_state(method), before)

    run_in_threads(2, work)


def test_a_change_of_type_keeps_the_residual():
    method = top_one()
    average_([torch.tensor([1.0, 2])], method)
    tensor = torch.zeros(2, dtype=torch.float64)
    average_([tensor], method)
    assert tensor.tolist() == [1, 0]


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "HOROVOD_SIZE"])
def test_launched_ranks_never_work_alone_by_accident(monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(RuntimeError, match=rf"{variable}=4.*hvd\.init"):
        average_([torch.ones(1)], Dense())
    monkeypatch.setenv(variable, "1")
    assert transports.running() == transports.Lone()


def test_the_one_scaler_is_found_and_two_are_an_error():
    def run(used, **options):
        method, results = top_one(**options), []
        for step, scale in enumerate([4.0, 1024.0, 0.5] if used else [1.0] * 3):
            if used:
                used.update(scale)
            (tensor,) = noise([(50,)], step)
            average_([tensor.mul_(scale)], method)
            results.append(tensor / scale)
        return results

    gc.collect()
    expected = run(None)
    scalers = [torch.amp.GradScaler("cpu") for _ in range(2)]
    scalers[0].scale(torch.ones(()))
    assert_same(run(scalers[0]), expected)
    scalers[1].scale(torch.ones(()))
    with pytest.raises(RuntimeError, match=r"2 GradScalers.*scaler="):
        run(scalers[0])
    assert_same(run(scalers[1], scaler=scalers[1]), expected)
    assert_same(run(None, scaler=False), expected)
    scalers.clear()


def test_importing_and_averaging_need_torch_alone():
    program = (
        "import sys; sys.modules.update(horovod=None, mpi4py=None, numpy=None)\n"
        "import torch, gradcomp\n"
        "gradcomp.average_([torch.ones(9000)], method := gradcomp.TopK())\n"
        "print(method.stats().steps)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120) == "1\n"
