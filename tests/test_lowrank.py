"""The low-rank kernels against the reference and against linear algebra."""

import pytest
import torch

from gradcomp.ops import lowrank
from gradcomp.segments import DTYPES, Segments
from tests.kernels import BACKENDS, NATIVE, assert_same, backend, guarded, make_feedback, new_status

# Either side of a vector, a block of rows, a strip and a chunk.
SHAPES = [(rows, row) for rows in (1, 3, 4, 5, 9) for row in (2, 15, 16, 17, 1023, 1025)]
SHAPES += [(300, 500), (70, 3, 5, 5)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rank", [1, 2, 4, 5, 9])
def test_products_equal_the_reference(dtype, rank):
    gradients = Segments.of([torch.randn(shape).to(dtype) for shape in SHAPES])
    layout = gradients.layout
    history = [torch.randn(size) for size in layout.sizes]
    sides = lowrank.factor_layouts(layout, rank)
    given = [torch.randn(side.numel, dtype=side.dtype) / 8 for side in sides]

    def run(name, threads):
        feedback = make_feedback(layout, history)
        matrices = feedback.residual.new.tensors
        (p, q), intact = guarded([side.numel for side in sides], layout.state_dtype)
        flat, also_intact = guarded(layout.sizes, dtype)
        output = Segments.of([tensor.view(shape) for tensor, shape in zip(flat, SHAPES)])
        with backend(name, threads):
            lowrank.multiply(gradients, feedback, lowrank.Factors(rank, p, given[1]))
            lowrank.project(Segments.of(matrices), lowrank.Factors(rank, given[0], q))
            factors, status = lowrank.Factors(rank, *given), new_status()
            lowrank.reconstruct(factors, output, 3, [0.7] * len(layout), status)
        assert intact() and also_intact() and status == 0
        return [p, q, *matrices], output.tensors

    expected = run("reference", 1)
    tolerance = 2000 * torch.finfo(layout.state_dtype).eps
    for name in NATIVE:
        actual = run(name, 1)
        torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=tolerance)
        assert_same(actual[1], expected[1])  # replicas depend on these bits
        assert_same(run(name, 3), actual)


def orthonormalised(vectors, key=None):
    like = Segments.of([torch.empty(2, vectors.shape[1], dtype=vectors.dtype)])
    result = vectors.clone()
    lowrank.orthonormalise(
        result.view(-1), lowrank.factor_layouts(like.layout, len(vectors))[1], key
    )
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("length", [7, 31, 32, 33, 1000])
def test_orthonormalise_keeps_the_span_with_the_same_bits_on_every_kernel(dtype, length):
    vectors = torch.randn(6, length, dtype=dtype)
    vectors[3] = vectors[1] + 1e-4 * vectors[3]
    info, results = torch.finfo(dtype), []
    sizes = torch.tensor([1, info.max / 8, info.tiny * 1e3, 1, 1e-5, 1], dtype=dtype).unsqueeze(1)
    for name in BACKENDS:
        with backend(name):
            results.append(basis := orthonormalised(vectors * sizes))
        torch.testing.assert_close(basis @ basis.t(), torch.eye(6, dtype=dtype))
        torch.testing.assert_close(vectors @ basis.t() @ basis, vectors)
    assert_same(results[1:], results[-1:] * len(NATIVE))
    torch.testing.assert_close(results[0], results[-1])


def test_vectors_that_add_nothing_become_zero_or_are_redrawn():
    vectors = torch.randn(4, 50)
    vectors[0], vectors[2] = 0, 3 * vectors[1]
    redrawn = []
    for name in BACKENDS:
        with backend(name):
            torch.testing.assert_close(
                orthonormalised(vectors).norm(dim=1), torch.tensor([0.0, 1, 0, 1])
            )
            redrawn.append(basis := orthonormalised(vectors, key=3))
            assert (
                orthonormalised(vectors.index_fill(1, torch.tensor(9), torch.inf), key=3)
                .isnan()
                .any()
            )
        torch.testing.assert_close(basis @ basis.t(), torch.eye(4))
    torch.testing.assert_close(redrawn, redrawn[:1] * len(redrawn))


def test_factors_of_the_wrong_size_are_refused():
    output = Segments.of([torch.empty(5, 7)])
    factors = lowrank.Factors(2, torch.empty(10), torch.empty(13))
    with pytest.raises(ValueError, match="should be 14 elements"):
        lowrank.reconstruct(factors, output, 1, [1.0], new_status())
