import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from processors import PROCESSORS, library_for
from zenith.kernels import matrix
from zenith.kernels.cpu import matmul
from zenith.kernels.cpu.kernels import NativeKernels
from zenith.kernels.cpu.library import load_library
from zenith.kernels.head import Head, head_log_probs, head_nll
from zenith.kernels.plain import Kernels
from zenith.kernels.quant.decoders import DECODERS
from zenith.kernels.quant.tensor import QuantizedTensor, dense, quantize

CPU = torch.device("cpu")
WITH_OUR_MATMUL = [x for x in PROCESSORS if not x.startswith("arm") and matmul.is_fastest(torch.bfloat16)]


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-7)])
def test_native_expansion_and_products_equal_the_plain_ones(processor, dtype, tolerance):
    kernels = NativeKernels(CPU, dtype, library_for(processor))
    torch.manual_seed(0)
    for kind in DECODERS:
        blocks = torch.randint(256, gguf.quant_shape_to_byte_shape((200, 512), kind), dtype=torch.uint8)
        if kind.name == "MXFP4":  # a scale of any exponent would overflow in a product, or underflow
            blocks[:, ::17] = blocks[:, ::17] % 32 + 110
        weight = QuantizedTensor(blocks, kind)
        expected = weight.dequantize()
        finite = expected.isfinite().all(1)  # random bytes make some scales infinite
        actual = kernels.expand([weight[:70], weight[70:]]).float()
        error = (actual - expected)[finite].unflatten(1, (-1, 32)).abs()
        assert finite.sum() > 20, kind
        assert (error <= tolerance * expected[finite].unflatten(1, (-1, 32)).abs().amax(2, True)).all(), kind
        for x in torch.randn(7, 512).to(dtype).split([1, 6]):
            product = kernels.multiply_blocks(x, [weight[finite][:9], weight[finite][9:]])
            bound = tolerance * x.float().abs() @ expected[finite].abs().T
            assert ((product - x.float() @ expected[finite].T).abs() <= bound).all(), kind


@pytest.mark.parametrize("processor", WITH_OUR_MATMUL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_matmul_of_blocks_is_that_of_the_expanded_matrix(processor, dtype):
    library = library_for(processor)
    reordered = quantize(torch.randn(48, 3328), Kind.Q8_0).blocks.unflatten(0, (3, 8, 2)).transpose(1, 2)
    parts = [QuantizedTensor(reordered, Kind.Q8_0), quantize(torch.randn(37, 3328), Kind.Q4_K)]
    parts += torch.randn(5, 3328).half(), torch.randn(3, 3328).bfloat16()
    x, *plus = (torch.randn(shape).to(dtype) for shape in ((14, 3328), (14, 4), (4, 93)))
    expected = matmul.matmul(library, x, NativeKernels(CPU, dtype, library).expand(parts).T, None, plus)
    assert torch.equal(matmul.matmul_blocks(library, x, parts, plus), expected)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_f16_value_is_read_exactly(processor):
    kernels = NativeKernels(CPU, torch.float32, library_for(processor))
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(-1, 32)
    torch.testing.assert_close(kernels.expand([weight]), weight.float(), rtol=0, atol=0, equal_nan=True)
    finite = weight[weight.isfinite().all(1)]
    assert torch.equal(kernels.multiply_blocks(torch.eye(32)[:8], [finite]), finite.float().T[:8])


@pytest.mark.parametrize("processor", WITH_OUR_MATMUL)
def test_q8_gives_a_token_the_same_product_in_any_small_batch(processor):
    library, parts = library_for(processor), [quantize(torch.randn(n, 160), Kind.Q8_0) for n in (40, 9)]
    x, narrow, b = (torch.randn(shape).bfloat16() for shape in ((16, 160), (16, 12), (49, 12)))
    x[2], x[3, 5], x[4, 7] = 0, 300, torch.nan
    together = matmul.matmul_blocks(library, x, parts, (narrow, b.T))
    expected = x.float() @ torch.cat(list(map(dense, parts))).T + narrow.float() @ b.float().T
    assert together[4].isnan().all()
    assert ((together - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num().max() < 2**-8
    for rows in (slice(0, 1), slice(1, 4), slice(6, 16)):
        assert torch.equal(matmul.matmul_blocks(library, x[rows], parts, (narrow[rows], b.T)), together[rows])


@pytest.mark.parametrize("tokens", [1, 3, 5, 9])
@pytest.mark.parametrize("columns", [96, 100])
def test_a_few_tokens_meet_bf16_weights_as_many_do(tokens, columns):
    kernels = NativeKernels(CPU, torch.bfloat16, load_library())
    x, weight, *update = (
        torch.randn(shape).bfloat16() for shape in ((tokens, columns), (37, columns), (tokens, 4), (4, 37))
    )
    expected = x.float() @ weight.float().T + update[0].float() @ update[1].float()
    assert (kernels.multiply_blocks(x, [weight]) is not None) == (tokens < 9 and columns == 96)
    torch.testing.assert_close(
        matrix.project(kernels, x, weight, update).float(), expected, atol=0.2, rtol=2**-7
    )


def test_a_large_matrix_is_expanded_a_band_at_a_time():
    expanded = []

    class Watched(Kernels):
        portions = Kernels.portions._replace(band=64 * 64)

        def expand(self, parts):
            expanded.append(super().expand(parts))
            return expanded[-1]

    kernels = Watched(CPU, torch.float32)
    parts = [
        quantize(torch.randn(150, 64), Kind.Q8_0),
        torch.randn(70, 64),
        quantize(torch.randn(9, 64), Kind.Q4_0),
    ]
    whole, x, targets = (
        torch.cat(list(map(dense, parts))),
        torch.randn(20, 64, requires_grad=True),
        torch.arange(20) * 11,
    )
    expected = torch.nn.functional.cross_entropy(x @ whole.T, targets, reduction="sum")
    gradient = torch.autograd.grad(expected, x)
    for actual in (
        head_nll(kernels, x, Head(parts), targets),
        -head_log_probs(kernels, x, Head(parts), targets).sum(),
    ):
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(torch.autograd.grad(actual, x), gradient, atol=1e-4, rtol=0)
    assert max(band.numel() for band in expanded) == 64 * 64
