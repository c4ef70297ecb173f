import pytest
import torch
import torch.nn.functional as F

from launcher.precision import cpu_kernels
from launcher.precision.levels import TORCH_DTYPES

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
    """Turns on the kernels for a CPU with or without the dtype's instructions, whichever this one is."""

    def turn_on(dtype="fp16", has_instructions=False):
        monkeypatch.setattr("launcher.precision.levels.native_dtypes", lambda _: {dtype: has_instructions})
        with precise(level="O1", dtype=dtype).forward():
            pass

    return turn_on


def results(function, inputs, scale=1.0):
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.float().square().mean() * scale, inputs)]


def make(shapes, dtype=torch.float16):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("has_instructions", [False, True])
def test_results_and_gradients_are_those_of_torchs_own_kernels(fast, name, dtype, has_instructions):
    function, shapes = CASES[name]
    low = TORCH_DTYPES[dtype]
    inputs = make(shapes, low)
    native = results(function, inputs)
    fast(dtype, has_instructions)
    for ours, theirs in zip(results(function, inputs), native, strict=True):
        assert ours.dtype == low
        assert (ours.float() - theirs.float()).norm() < 2 * torch.finfo(low).eps * theirs.float().norm()


@pytest.mark.parametrize(
    "name, shapes, dtype, has_instructions, widened",
    [
        ("conv", None, "fp16", False, ["forward", "backward"]),
        ("conv", None, "bf16", False, ["forward", "backward"]),
        ("conv", None, "fp16", True, ["backward"]),
        ("conv", None, "bf16", True, []),
        ("attention", None, "fp16", True, ["backward"]),
        ("attention", [(1, 1, 256, 8)] * 3, "bf16", True, ["backward"]),
        ("attention", [(1, 1, 257, 8)] * 3, "bf16", True, []),
    ],
)
def test_which_passes_run_in_fp32(fast, monkeypatch, name, shapes, dtype, has_instructions, widened):
    class Watched:
        def __init__(self, op, original):
            self.op, self.original = op, original

        def call_boxed(self, keys, *args, **kwargs):
            if name in self.op and args[0].dtype == torch.float32:
                seen.append("backward" if "backward" in self.op else "forward")
            return self.original.call_boxed(keys, *args, **kwargs)

    seen, watched = [], {op: Watched(op, original) for op, original in cpu_kernels.originals().items()}
    monkeypatch.setattr(cpu_kernels, "originals", lambda: watched)
    fast(dtype, has_instructions)
    results(CASES[name][0], make(shapes or CASES[name][1], TORCH_DTYPES[dtype]))
    assert seen == widened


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

    seen, kernel = [], cpu_kernels.widened_kernel(Original(), torch.float16, rounded=1)
    dtypes = [torch.float16, torch.bfloat16, torch.float64]
    assert [kernel(None, torch.eye(2, dtype=d), torch.eye(2, dtype=d)).dtype for d in dtypes] == dtypes
    assert seen == [torch.float32, torch.bfloat16, torch.float64]


def test_mixed_dtypes_are_still_an_error(fast):
    fast()
    with pytest.raises(RuntimeError, match="same dtype"):
        torch.eye(2).half().mm(torch.eye(2))
