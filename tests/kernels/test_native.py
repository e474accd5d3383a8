"""Each C++ kernel against its plain version in f32, forward and backward."""

import platform
import subprocess

import pytest
import torch

from agreement import CPU, PLAIN, assert_agrees, assert_close
from zenith.kernels.cpu.kernels import CpuKernels, NativeKernels
from zenith.kernels.cpu.library import SOURCES
from zenith.kernels.cpu.matmul import matmul
from zenith.kernels.softmax import Softmax

SUM_TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-3}  # of a product that is kept in f32


@pytest.mark.parametrize("shape", [(1, 3), (70, 576), (33, 3, 23)])
def test_rms_norm(native, shape):
    x, weight = torch.randn(shape, dtype=native.dtype), torch.randn(shape[-1])
    assert_agrees(native, lambda k, x, w: k.rms_norm(x, w, 1e-5), x, weight)
    assert_agrees(native, lambda k, r, x, w: k.add_rms_norm(r, x, w, 1e-5), torch.randn(shape), x, weight)


@pytest.mark.parametrize(("heads", "size"), [(1, 2), (9, 64), (3, 42)])
def test_rotate_a_slice_of_a_fused_projection(native, heads, size):
    angles = torch.randn(37, size // 2)
    fused = torch.randn(37, heads + 2, size, dtype=native.dtype)
    assert_agrees(native, lambda k, x: k.rotate(x[:, 1:-1], angles.cos(), angles.sin()), fused)


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh"])
@pytest.mark.parametrize("spread", [1, 200])
def test_gate(native, activation, spread):
    gate_up = torch.randn(67, 2 * 301, dtype=native.dtype) * spread
    assert_agrees(native, lambda k, x: k.gate(x, activation), gate_up)


@pytest.mark.parametrize("window", [None, 1, 7, 64, 100])
@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "size"),
    [([1], 1, 1, 2), ([64, 1, 65, 3, 200], 9, 3, 64), ([130, 127], 8, 2, 10), ([77], 2, 2, 136)],
)
def test_attention(native, lengths, heads, kv_heads, size, window):
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    qkv = torch.randn(sum(lengths), heads + 2 * kv_heads, size, dtype=native.dtype)

    def attention(kernels, qkv):
        return kernels.attention(*qkv.split([heads, kv_heads, kv_heads], 1), bounds, size**-0.5, window)

    assert_agrees(native, attention, qkv)


@pytest.mark.parametrize("window", [None, 100, 449, 700])
def test_attention_on_samples_of_several_segments(native, window):
    bounds, qkv = torch.tensor([0, 1601, 1604, 2117]), torch.randn(2117, 4, 8, dtype=native.dtype)

    def attention(kernels, qkv):
        return kernels.attention(*qkv.split([2, 1, 1], 1), bounds, 1.0, window)

    assert_agrees(native, attention, qkv)
    gradients = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        gradients += torch.autograd.grad(attention(native, qkv.requires_grad_()).sum(), qkv)
    assert torch.equal(*gradients)


@pytest.mark.parametrize(("cap", "has_sinks"), [(1.5, False), (None, True), (50, True)])
@pytest.mark.parametrize("window", [None, 7])
def test_attention_with_a_cap_or_sinks(native, cap, has_sinks, window):
    bounds, qkv = torch.tensor([0, 600, 601, 667]), torch.randn(667, 8, 16, dtype=native.dtype)

    def attention(kernels, qkv, sinks=None):
        return kernels.attention(*qkv.split([4, 2, 2], 1), bounds, 0.4, window, Softmax(cap, sinks))

    assert_agrees(native, attention, qkv, *[torch.tensor([-9.0, 0, 2, 9])] * has_sinks)


@pytest.mark.parametrize("size", [192, 256, 512])
def test_attention_with_wide_heads(native, size):
    bounds, qkv = torch.tensor([0, 70, 73]), torch.randn(73, 4, size, dtype=native.dtype)
    assert_agrees(native, lambda k, x: k.attention(*x.split([2, 1, 1], 1), bounds, size**-0.5, None), qkv)


def test_attention_with_scores_far_from_zero(native):
    q, k, v = torch.randn(3, 70, 2, 16, dtype=native.dtype)
    bounds = torch.tensor([0, 70])
    out = native.attention(q + 30, k - 30, v, bounds, 0.25, None)
    expected = PLAIN.attention((q + 30).float(), (k - 30).float(), v.float(), bounds, 0.25, None)
    torch.testing.assert_close(out.float(), expected, atol=0.03, rtol=0)


def test_attention_takes_nothing_from_a_later_token(native):
    qkv, bounds = torch.randn(3, 100, 2, 24, dtype=native.dtype), torch.tensor([0, 100])
    before = native.attention(*qkv, bounds, 0.2, None)
    qkv[:, 81:] *= -1000
    assert torch.equal(native.attention(*qkv, bounds, 0.2, None)[:81], before[:81])


@pytest.mark.parametrize("shape", ["alike", "a sink", "a large channel", "tokens of any size"])
def test_bf16_attention_loses_little_more_than_the_rounding_of_its_results(library, shape):
    torch.manual_seed(0)
    q, k, v, dout = torch.randn(4, 300, 1, 64)
    if shape == "alike":  # the largest sums that integers can meet
        q, v[..., 0], dout[..., 1] = q / 100, v[..., 0] + 30, dout[..., 1] + 30
    if shape == "a sink":
        q[..., 0], k[0, :, 0], v[0] = 8, 8, v[0] / 20
    if shape == "a large channel":
        k[..., 5] += 30
    if shape == "tokens of any size":
        v, dout = (
            v * torch.logspace(-3, 3, 300)[:, None, None],
            dout * torch.logspace(-6, -12, 300)[:, None, None],
        )
    results = []
    for kernels in (NativeKernels(CPU, torch.bfloat16, library), PLAIN):
        qkv = [x.bfloat16().to(kernels.dtype).requires_grad_() for x in (q, k, v)]
        out = kernels.attention(*qkv, torch.tensor([0, 300]), 0.125, None)
        results.append([out, *torch.autograd.grad(out, qkv, dout.bfloat16().to(kernels.dtype))])
    errors = [
        ((ours - plain).double().norm() / plain.double().norm()).item()
        for ours, plain in zip(*results, strict=True)
    ]
    assert max(errors) < (0.02 if shape == "a large channel" else 0.005)


@pytest.mark.parametrize(("vocabulary", "spread"), [(3, 1), (1001, 20), (1001, 5000)])
def test_capped_cross_entropy(native, vocabulary, spread):
    logits, targets = (
        (torch.randn(19, vocabulary) * spread).to(native.dtype),
        torch.randint(vocabulary, (19,)),
    )
    reference = logits.float().clone().requires_grad_()
    expected = torch.nn.functional.cross_entropy(30 * (reference / 30).tanh(), targets, reduction="none")
    expected.sum().backward()
    for kernels, own in ((native, logits.clone()), (PLAIN, logits.float().clone())):
        torch.testing.assert_close(
            kernels.capped_cross_entropy(own, targets, True, 30), expected, atol=1e-4, rtol=0
        )
        assert_close(own, reference.grad, kernels.dtype)


@pytest.mark.parametrize("vocabulary", [3, 1001, 49152])
def test_cross_entropy(native, vocabulary):
    logits = (torch.randn(19, vocabulary) * 9 - 50).to(native.dtype)
    targets = torch.randint(vocabulary, (19,))
    reference = logits.float().clone().requires_grad_()
    expected = torch.nn.functional.cross_entropy(reference, targets, reduction="none")
    expected.sum().backward()
    for kernels in (native, PLAIN):
        gradient = logits.clone()
        assert_close(kernels.cross_entropy(gradient, targets, False), expected, torch.float32)
        assert torch.equal(gradient, logits)
        assert_close(kernels.cross_entropy(gradient, targets, True), expected, torch.float32)
        assert_close(gradient, reference.grad, native.dtype)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_input_is_never_hidden(native, poison):
    x = torch.randn(5, 32, dtype=native.dtype)
    x[2, 3] = poison
    heads = x.view(5, 2, 16)
    assert not native.rms_norm(x, torch.ones(32), 1e-5).isfinite().all()
    assert not native.gate(x, "silu").isfinite().all()
    assert not native.attention(heads, heads, heads, torch.tensor([0, 5]), 0.25, None).isfinite().all()
    for left, right in ((x, x.T.nan_to_num(1, 1)), (x.nan_to_num(1, 1), x.T)):
        assert not matmul(native.library, left, right, None, None).isfinite().all()
    assert not native.cross_entropy(x, torch.zeros(5, dtype=torch.long), False).isfinite().all()


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True)])
def test_f32_matmul_through_onednn(transposed):
    left, right = torch.randn(301, 301), torch.randn(301, 301)
    left, right = (x.T if flip else x for x, flip in zip((left, right), transposed, strict=True))
    kernels = CpuKernels(CPU, torch.float32)
    assert_close(kernels.matmul(left, right), left @ right, torch.float32)
    assert_close(kernels.matmul(left, right, onto=torch.ones(301, 301)), left @ right + 1, torch.float32)


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 1, 1), (13, 33, 17), (50, 64, 112), (1600, 7, 130), (25, 3101, 65), (269, 1043, 301)],
)
def test_matmul(native, rows, depth, columns, transposed):
    def matrix(height, width, flip):
        """Within a larger one of NaN, so that reading past an edge shows."""
        whole = torch.full((width + 2, height + 2) if flip else (height + 2, width + 2), torch.nan)
        inner = whole.to(native.dtype)[1:-1, 1:-1].normal_()
        return inner.T if flip else inner

    def multiply(*arguments, onto=None, plus=None):
        return matmul(native.library, *arguments, onto, plus)

    left, right = matrix(rows, depth, transposed[0]), matrix(depth, columns, transposed[1])
    extra = matrix(rows, 5, transposed[1]), matrix(5, columns, transposed[0])
    product, second = left.float() @ right.float(), extra[0].float() @ extra[1].float()
    assert_close(multiply(left, right), product, native.dtype)
    summed = multiply(left, right, onto=torch.ones(rows, columns), plus=extra)
    assert (summed - (product + second + 1)).abs().max() < SUM_TOLERANCE[native.dtype] * summed.abs().max()
    assert torch.equal(multiply(left[-1:], right), multiply(left, right)[-1:])


@pytest.mark.parametrize(("depth", "rank"), [(66, 4), (3330, 16), (64, 3)])
def test_a_few_rows_get_the_bits_that_they_get_among_many(native, depth, rank):
    shapes = (140, depth), (133, depth), (140, rank), (133, rank)
    x, weight, narrow, b = (torch.randn(shape).to(native.dtype) for shape in shapes)

    def first(rows):
        return matmul(native.library, x[:rows], weight.T, torch.ones(rows, 133), (narrow[:rows], b.T))

    many = first(140)
    for rows in (1, 8, 17, 32, 49, 128):
        assert torch.equal(first(rows), many[:rows])


def test_a_deep_product_is_summed_in_slices(native, monkeypatch):
    for name, value in {"_DEEPEST": 100, "_SLICE": 64, "_SLICED_FROM": 10}.items():
        monkeypatch.setattr(f"zenith.kernels.cpu.kernels.{name}", value)
    left, right, *plus = (torch.randn(x).to(native.dtype) for x in ((13, 201), (201, 9), (13, 4), (4, 9)))
    expected = left.float() @ right.float() + plus[0].float() @ plus[1].float()
    assert_close(native.matmul(left, right, plus=plus), expected, native.dtype)
    for onto in (torch.ones(13, 9), torch.ones(13, 9, dtype=native.dtype)):
        assert native.matmul(left, right, onto, plus) is onto
        assert_close(onto, expected + 1, native.dtype)


@pytest.mark.parametrize("shape", ["alike", "one spike", "rows of any size"])
def test_bf16_matmul_neither_overflows_nor_loses_more_than_bf16_does(library, shape):
    torch.manual_seed(0)
    x = torch.ones(40, 5000) if shape == "alike" else torch.randn(40, 5000)
    if shape == "one spike":
        x[:, 7] = -30_000
    if shape == "rows of any size":
        x *= torch.logspace(-12, 12, 40)[:, None]
        x[0] = 0
    x = x.bfloat16()
    error = matmul(library, x, x.T, torch.zeros(40, 40), None) - x.double() @ x.double().T
    lengths = x.double().norm(dim=1)
    assert (error.abs() <= 2**-9 * lengths[:, None] * lengths).all()


@pytest.mark.parametrize(("depth", "spike"), [(256, 0), (256, 12), (256, 30_000), (1043, 40)])
def test_a_large_matmul_gives_the_bits_of_its_parts_on_any_number_of_threads(native, depth, spike):
    """Only the large one goes by Strassen's method, which adds up values from both halves of a chunk."""
    left, right = torch.randn(1571, depth), torch.randn(depth, 259)
    for matrix in (left, right.T):
        matrix[torch.arange(len(matrix)), torch.randint(2, (len(matrix),)) * 128] += spike
    left, right = left.to(native.dtype), right.to(native.dtype)
    parts = torch.cat([matmul(native.library, part, right, None, None) for part in left.split(200)])
    for threads in (1, 5):
        torch.set_num_threads(threads)
        assert torch.equal(matmul(native.library, left, right, None, None), parts)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("processor", ["alderlake", "icelake-server", "cooperlake"])
def test_the_kernels_are_valid_for_processors_that_may_not_be_here(processor):
    command = ["c++", "-std=c++17", "-fopenmp", "-fsyntax-only", f"-march={processor}"]
    done = subprocess.run([*command, *SOURCES.glob("*.cpp")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
