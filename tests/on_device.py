"""What only a GPU can show. `make gpu-check` runs these, and rehearses those that it can."""

import sys
import warnings

import pytest
import torch

import gradcomp
from benchmarks import shapes
from gradcomp import ops
from gradcomp.engine import Engine
from gradcomp.integrations.average import _Tensors
from gradcomp.ops import backend, cuda
from gradcomp.segments import MAX_NUMEL, Segments
from gradcomp.transports import Lone, run_in_threads
from tests import launch
from tests.devices import TENSORS_ON
from tests.scenarios import schemes
from tests.scenarios.world import METHODS, SHAPES, World, assert_same, build, noise, through_a_file

needs_gpu = pytest.mark.skipif(TENSORS_ON.type != "cuda", reason="a rehearsal has no GPU")
# Auto plans for its device, so its results differ from one to another.
BUILT_IN = [name for name in METHODS if name not in ("Int8", "Auto")]
LOW_RANK = ("PowerSGD", "PerLayer")  # whose sums are in another order
LONG_ENOUGH = 50_000_000  # cycles, for the host to run well ahead


def on_device(tensors):
    return [tensor.to(TENSORS_ON, copy=True) for tensor in tensors]


def assert_alike(name, actual, expected):
    tolerance = 1e-3 if name in LOW_RANK else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_device=False)


def test_the_kernels_are_in_use():
    assert backend.kernels_for(torch.empty(1, device=TENSORS_ON)) is not None


@pytest.mark.parametrize("ranks", [2, 5])
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_step_gives_what_it_does_on_the_cpu(name, ranks):
    model = shapes.resnet50()[:: 7 if TENSORS_ON.type == "cuda" else 40]

    def run(device):
        def work(transport):
            exchange = World(transport, device).link(build(name, bucket_bytes=None), None)
            return [exchange(noise(model, transport.rank, step)) for step in range(3)]

        return run_in_threads(ranks, work)[-1]

    assert_alike(name, run(TENSORS_ON), run("cpu"))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_checkpoint_moves_between_devices(name):
    first, second = build(name), build(name)
    gradcomp.average_(on_device(noise(SHAPES, 0)), first, Lone())
    second.load_state_dict(through_a_file(first.state_dict()))
    gradcomp.average_(expected := on_device(noise(SHAPES, 1)), first, Lone())
    gradcomp.average_(actual := noise(SHAPES, 1), second, Lone())
    assert_alike(name, actual, expected)


@needs_gpu
@pytest.mark.parametrize("name", [name for name in BUILT_IN if not name.startswith("Threshold")])
def test_a_step_reads_one_flag_on_the_host(name):
    method, gradients = build(name), on_device(noise(SHAPES))
    gradcomp.average_(gradients, method, Lone())
    with warnings.catch_warnings(record=True) as reads:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            gradcomp.average_(gradients, method, Lone())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(read.message) for read in reads) == 1


@pytest.mark.parametrize("name", ["delayed", "delayed TopK", "DPSGD, overlap", "DCD", "Choco"])
def test_a_scheme_gives_what_it_does_on_the_cpu(name):
    def run(device):
        def work(transport):
            model = schemes.Bowl(SHAPES, torch.float32).to(device)
            inner = torch.optim.SGD(model.parameters(), lr=0.125)  # whose products are exact
            optimizer = schemes.SCHEMES[name](inner, transport)
            for step in range(8):
                for parameter, gradient in zip(model, noise(SHAPES, transport.rank, step)):
                    parameter.grad = gradient.to(device)
                optimizer.step()
            optimizer.drain(model)
            return schemes.flat(model)

        return run_in_threads(3, work)[-1]

    assert_alike(name, run(TENSORS_ON), run("cpu"))


@needs_gpu
def test_a_call_does_not_wait_for_its_stream():
    segments = Segments.of(on_device(noise([(100,)] * 3000)))
    ops.sum_squares(segments)
    torch.cuda._sleep(20 * LONG_ENOUGH)
    slept = torch.cuda.current_stream().record_event()
    sums = ops.sum_squares(segments)
    assert not slept.query()
    torch.testing.assert_close(sums, torch.stack(segments.tensors).double().square().sum(1))


@needs_gpu
@pytest.mark.parametrize("name", ["DGC", "TernGrad", "PowerSGD"])
def test_gradients_may_come_late_and_from_streams_of_their_own(name):
    def run(streams):
        method, results = build(name, bucket_bytes=100_000), []
        source = _Tensors(method, Lone())
        engine = Engine(method, source, Lone())
        source.tensors = {str(i): each for i, each in enumerate(on_device(noise(SHAPES)))}
        engine.finish()
        for step in range(3):
            given = on_device(noise(SHAPES, step))
            torch.cuda.synchronize()
            for i, stream in reversed(list(enumerate(streams))):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(LONG_ENOUGH * (i + step) % (3 * LONG_ENOUGH))
                    source.tensors[str(i)].copy_(given[i])
                    engine.ready(str(i))
            engine.finish()
            engine.commit()
            results.append(on_device(source.tensors.values()))
        return results

    assert_same(run([torch.cuda.Stream() for _ in SHAPES]), run([None] * len(SHAPES)))


@needs_gpu
def test_without_kernels_the_reference_runs_and_says_so_once(monkeypatch):
    monkeypatch.setattr(cuda, "module", lambda: None)
    monkeypatch.setattr(cuda, "obstacle", cuda.obstacle.__wrapped__)
    with pytest.warns(UserWarning, match="built without nvcc") as said:
        for name in ("DGC", "QSGD", "OneBit", "Threshold", "FP16", "RandomK", "PowerSGD"):
            gradcomp.average_(actual := on_device(noise(SHAPES)), build(name), Lone())
            gradcomp.average_(expected := noise(SHAPES), build(name), Lone())
            torch.testing.assert_close(actual, expected, check_device=False)
    assert len(said) == 1


@needs_gpu
@pytest.mark.parametrize("name", ["TopK", "QSGD", "ScaledSign", "FP16", "Dense", "PowerSGD"])
def test_the_end_of_the_largest_tensor_arrives(name):
    if torch.cuda.mem_get_info()[1] < 39 << 30:
        pytest.skip("it takes a GPU with 40 GB")
    gradient = torch.zeros(MAX_NUMEL // 1024, 1024, device=TENSORS_ON)
    gradient[-1] = 3
    method = build(name)
    gradcomp.average_([gradient], method, Lone())
    method.streams.clear()  # frees its state now
    torch.testing.assert_close(gradient[-1], torch.full_like(gradient[-1], 3))
    assert not gradient[:-1].any()


# NCCL refuses two ranks on one GPU.
@pytest.mark.parametrize(("kind", "ranks"), [("gloo", 2), pytest.param("nccl", 1, marks=needs_gpu)])
def test_ddp_gives_what_it_does_on_the_cpu(kind, ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    worker = ["-m", "tests.scenarios.ddp_on_device", kind]
    status, output = launch.run([*torchrun, "--nproc-per-node", ranks, *worker], timeout=120)
    assert status == 0, output
