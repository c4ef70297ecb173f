import pytest
import torch
import torch.nn.functional as F

from launcher.precision import cpu_fp16

CASES = {
    "linear": (F.linear, [(6, 16), (8, 16), (8,)]),
    "mm": (torch.mm, [(6, 16), (16, 8)]),
    "bmm": (torch.bmm, [(2, 6, 16), (2, 16, 8)]),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=2), [(2, 6, 8), (2, 6, 16), (2, 16, 8)]),
    "addbmm": (torch.addbmm, [(6, 8), (2, 6, 16), (2, 16, 8)]),
    "mv": (torch.mv, [(6, 16), (16,)]),
    "addmv": (torch.addmv, [(6,), (6, 16), (16,)]),
    "conv": (F.conv2d, [(2, 3, 8, 8), (4, 3, 3, 3), (4,)]),
    "grouped conv": (lambda x, w: F.conv1d(x, w, groups=2, stride=2), [(2, 4, 9), (4, 2, 3)]),
    "transposed conv": (F.conv_transpose2d, [(2, 3, 5, 5), (3, 4, 3, 3), (4,)]),
    "attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [(2, 2, 6, 8)] * 3),
}


@pytest.fixture
def fast(precise, monkeypatch):
    """Turns the fast kernels on, even on a CPU that would not need them."""
    monkeypatch.setattr("launcher.precision.levels.native_dtypes", lambda _: {"fp16": False, "bf16": False})

    def turn_on():
        with precise(level="O1").forward():
            pass

    return turn_on


def results(function, inputs, scale=1.0):
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.float().square().mean() * scale, inputs)]


def make(shapes):
    return [torch.randn(shape).half().requires_grad_() for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_those_of_native_fp16(fast, name):
    function, shapes = CASES[name]
    inputs = make(shapes)
    native = results(function, inputs)
    fast()
    for ours, theirs in zip(results(function, inputs), native, strict=True):
        assert ours.dtype == torch.float16
        assert (ours.float() - theirs.float()).norm() < 2e-3 * theirs.float().norm()


@pytest.mark.parametrize("name", ["linear", "conv", "bmm"])
def test_gradients_overflow_at_the_same_scale_as_in_native_fp16(fast, name):
    function, shapes = CASES[name]
    inputs = make(shapes)

    def first_overflow():
        return next(n for n in range(40) if not all(r.isfinite().all() for r in results(function, inputs, 2.0**n)))

    native = first_overflow()
    fast()
    assert first_overflow() == native > 0


def test_small_products_vanish_where_fp16_ends(fast):
    fast()
    small = torch.tensor([[2.0**-12], [2.0**-14]]).half()
    assert small.mm(small[:1]).flatten().tolist() == [2.0**-24, 0.0]


def test_the_original_kernel_is_given_fp32_and_only_for_fp16():
    class Original:
        def call_boxed(self, keys, a, b):
            seen.append(a.dtype)
            return a @ b

    seen, kernel = [], cpu_fp16._widened(Original(), rounded=1)
    dtypes = [torch.float16, torch.bfloat16, torch.float64]
    assert [kernel(None, torch.eye(2, dtype=d), torch.eye(2, dtype=d)).dtype for d in dtypes] == dtypes
    assert seen == [torch.float32, torch.bfloat16, torch.float64]


def test_mixed_dtypes_are_still_an_error(fast):
    fast()
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.eye(2).half().mm(torch.eye(2))
