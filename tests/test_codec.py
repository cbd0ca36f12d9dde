"""Mistakes in a user's own method. The example's Int8 is in the suite of promises."""

from dataclasses import dataclass

import pytest
import torch

import gradcomp
from gradcomp.transports import run_in_threads
from tests.scenarios.world import assert_same, averaged, noise


def codec(encode, decode=lambda parts, numel: parts[0], **attributes):
    methods = {"encode": staticmethod(encode), "decode": staticmethod(decode)}
    return type("Mine", (gradcomp.Codec,), methods | attributes)()


def test_a_codec_may_return_one_tensor_and_work_in_place():
    (gradient,) = noise([(9001,)])
    method = codec(lambda values, _: values.mul_(2).half(), lambda parts, _: parts[0].div_(2))
    sent = averaged(gradient, method) + averaged(torch.zeros(9001), method)
    torch.testing.assert_close(sent, gradient)


def test_the_generator_differs_by_rank_and_step_and_is_reproducible():
    def work(transport):
        method = codec(lambda v, g: torch.randn(v.shape, generator=g), error_feedback=False)
        return torch.stack([averaged(torch.ones(9000), method, transport) for _ in range(2)])

    results = run_in_threads(2, work)[0]
    assert_same(results, run_in_threads(2, work)[0])
    assert results.var() == pytest.approx(0.5, rel=0.05) and abs(results.corrcoef()[0, 1]) < 0.05


@pytest.mark.parametrize("error_feedback", [True, False])
def test_a_codec_never_sees_the_loss_scale(error_feedback):
    method = codec(lambda values, _: values.clamp(-1, 1), error_feedback=error_feedback)
    method.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    gradient = method.scaler.scale(torch.full((9000,), 0.5))
    assert_same(averaged(gradient, method), gradient)


def test_a_dataclass_can_be_a_codec_and_is_told_to_call_init():
    @dataclass
    class Forgetful(type(codec(lambda values, _: values))):
        levels: int = 3

    class Careful(Forgetful):
        def __init__(self):
            gradcomp.Codec.__init__(self)

    gradient = torch.ones(9000)
    assert_same(averaged(gradient, gradcomp.PerLayer({"*": Careful()})), gradient)
    with pytest.raises(AttributeError, match=r"must call super\(\).__init__"):
        averaged(gradient, Forgetful())


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (codec(lambda values, _: values[values > 0]), "must not depend on the values"),
        (codec(lambda values, _: (values, 1.0)), "Mine.encode must return tensors"),
        (codec(lambda values, _: values.mean()), "Mine.decode must return 9000 flat values"),
    ],
)
def test_a_broken_codec_is_named(method, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        averaged(torch.ones(9000), method)
