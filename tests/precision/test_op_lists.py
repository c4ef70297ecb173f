import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from launcher.config import op_lists
from launcher.config.amp import AMPConfig, OpMoves
from launcher.distributed import accelerator
from launcher.errors import Refusal
from launcher.precision import casting
from launcher.precision.levels import resolve_amp
from launcher.torch_private import schema

HOW_TO_CHOOSE = """
Put each into one group in launcher/config/op_lists.py:
  low     a matrix product or convolution, which gains speed and sums in fp32 inside
  fp32    its result can be far larger than its input, or needs the digits; FP32_ONLY if a low kernel is missing
  widest  it takes several float tensors that must share a dtype
  follow  it is as safe in low precision as its input is
If in doubt choose fp32: that can cost speed, never correctness.
"""

# The torch release in which the lists were last compared with aten. An older one may lack a few of their names.
CHECKED_WITH = (2, 13)
IN_OTHER_RELEASES = {"align_as", "align_tensors", "linalg_matrix_sqrth", "linalg_polar"}

# Ops of one tensor that still need a bound, a sparse tensor, or another shape than a matrix.
NEED_MORE = {"clamp", "clip", "linalg_tensorinv", "native_norm", "vander"}

half, single = torch.float16, torch.float32


def relevant_ops():
    return casting.computing_ops(casting.names_in_torch())


def test_every_relevant_op_is_in_a_list():
    missing = sorted(relevant_ops() - set(op_lists.LIST_OF))
    assert not missing, f"These ops of torch {torch.__version__} are in no list: {missing}{HOW_TO_CHOOSE}"


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_op_that_is_in_no_list_runs_in_fp32_and_is_still_named(precise, monkeypatch, level):
    monkeypatch.delitem(op_lists.LIST_OF, "flipud")
    monkeypatch.setattr(casting, "unlisted_ops", casting.unlisted_ops.__wrapped__)
    with precise(level=level).forward():
        assert torch.ones(2, 2).half().flipud().dtype == single
    with pytest.raises(AssertionError, match="flipud"):
        test_every_relevant_op_is_in_a_list()


def test_no_op_is_in_two_lists():
    counts = Counter(op for groups in op_lists.GROUPS.values() for group in groups for op in group)
    twice = [op for op, count in counts.items() if count > 1]
    assert not twice, f"These ops are listed twice: {twice}{HOW_TO_CHOOSE}"


@pytest.mark.skipif(
    tuple(map(int, torch.__version__.split(".")[:2])) != CHECKED_WITH, reason="ops come and go between releases"
)
def test_no_list_names_an_unknown_op():
    assert set(op_lists.LIST_OF) - relevant_ops() == IN_OTHER_RELEASES


def test_the_lists_load_without_torch():
    code = "import sys, launcher.config.op_lists, launcher.cli.ops_table; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).strip() == "False"


CALLS = {
    "mm": lambda a, b: a.mm(b),
    "matmul": lambda a, b: a @ b,
    "linear": F.linear,
    "mv": lambda a, b: a.mv(b[0]),
    "dot": lambda a, b: a[0].dot(b[0]),
    "einsum": lambda a, b: torch.einsum("ij,jk->ik", [a, b]),
    "conv1d": lambda a, b: F.conv1d(a[None], b[:, :, None], padding="same"),
    "scaled_dot_product_attention": lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None], attn_mask=b),
    "exp": lambda a, b: a.exp(),
    "pow": lambda a, b: a**2,
    "sum": lambda a, b: a.sum(0),
    "softmax": lambda a, b: a.softmax(-1),
    "layer_norm": lambda a, b: F.layer_norm(a, (4,), b[0]),
    "mse_loss": F.mse_loss,
    "binary_cross_entropy": F.binary_cross_entropy,
    "linalg_inv": lambda a, b: torch.linalg.inv(a),
    "relu": lambda a, b: a.relu(),
    "tanh": lambda a, b: a.tanh(),
    "max_pool3d": lambda a, b: F.max_pool3d(a[None, None], 1),
    "upsample_nearest1d": lambda a, b: F.interpolate(a[None], scale_factor=2),
    "add": lambda a, b: a + b,
    "cat": lambda a, b: torch.cat([a, b]),
    "lerp": lambda a, b: a.lerp(b, 0.5),
    "index_put": lambda a, b: a.index_put((torch.arange(4, device=a.device),), b),
}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("op", CALLS)
def test_an_op_gives_the_dtype_of_its_list(precise, device, op, dtype):
    precision = precise(device=device, dtype=dtype)
    low = precision.dtype
    expected = {
        "low": [low, low, low],
        "fp32": [single, single, single],
        "follow": [low, low, single],
        "widest": [low, single, single],
    }[op_lists.LIST_OF[op]]
    x = torch.rand(4, 4, device=device)
    with precision.forward():
        got = [CALLS[op](x.to(a), x.to(b)).dtype for a, b in [(low, low), (low, single), (single, single)]]
    assert got == expected


def test_every_listed_op_of_one_tensor_gives_the_dtype_of_its_list(precise):
    x = (torch.rand(4, 4) / 8 + torch.eye(4) / 2).half()
    precision, checked = precise(level="O1"), 0
    for name in sorted(op_lists.WIDE_RANGE | op_lists.FP32_ONLY | op_lists.MILD):
        for op in casting.overloads(name):
            required = [str(argument.type) for argument in schema(op).arguments if not argument.has_default_value()]
            results = [str(result.type) for result in schema(op).returns]
            if required != ["Tensor"] or results != ["Tensor"] or name in NEED_MORE:
                continue
            if (reference := op(x.float())).dtype == single:
                with precision.forward():
                    result = op(x)
                assert result.dtype == (half if name in op_lists.MILD else single), name
                assert result.shape == reference.shape
                checked += 1
    assert checked > 100


def test_a_dtype_that_the_caller_asks_for_wins(precise):
    with precise(level="O1").forward():
        assert torch.linalg.vector_norm(torch.ones(2).half(), dtype=half).dtype == half


def test_fp64_and_integers_are_never_cast(precise):
    with precise(level="O1").forward():
        assert torch.ones(2, 2).double().mv(torch.ones(2).double()).dtype == torch.float64
        assert torch.ones(2).long().sum().dtype == torch.int64


MODES = {
    # mm of fp32, mm of fp16, exp of fp32, exp of fp16, relu of fp32, relu of fp16
    "must_keep_origin_dtype": "fp32 fp16 fp32 fp16 fp32 fp16",
    "force_fp16": "fp16 fp16 fp16 fp16 fp16 fp16",
    "force_fp32": "fp32 fp32 fp32 fp32 fp32 fp32",
    "allow_fp32_to_fp16": "fp32 fp16 fp32 fp16 fp32 fp16",
    "allow_fp32_to_bf16": "fp32 fp16 fp32 fp16 fp32 fp16",
    "allow_mix_precision_fp16": "fp16 fp16 fp32 fp32 fp32 fp16",
    "allow_mix_precision_bf16": "bf16 bf16 fp32 fp32 fp32 fp16",
}


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_casts_as_its_table_says(precise, device, mode):
    names = {single: "fp32", half: "fp16", torch.bfloat16: "bf16"}
    x = torch.rand(2, 2, device=device)
    with precise(device=device, precision_mode=mode).forward():
        got = [op(x.to(dtype)).dtype for op in (lambda t: t.mm(t), torch.exp, torch.relu) for dtype in (single, half)]
    assert " ".join(names[dtype] for dtype in got) == MODES[mode]


@pytest.mark.parametrize(("mode", "kept"), [("allow_fp32_to_fp16", 2**-10), ("allow_fp32_to_bf16", 0.0)])
def test_allow_modes_round_matrix_ops_although_they_return_fp32(precise, mode, kept):
    with precise(precision_mode=mode).forward():
        assert torch.tensor([[1 + 2**-10 + 2**-20]]).mm(torch.ones(1, 1)).item() == 1 + kept


def test_force_fp16_spares_ops_without_an_fp16_kernel_and_takes_plain_numbers(precise):
    x = torch.eye(2)
    with precise(precision_mode="force_fp16").forward():
        assert torch.linalg.inv(x).dtype == single
        results = [x + 1, 1 - x, x % 2, x // 1, 2**x, torch.where(x > 0, x, 0.0), F.normalize(x)]
    assert {result.dtype for result in results} == {half}


@pytest.mark.parametrize(("has_bf16", "dtype", "scale"), [(True, "bf16", 1.0), (False, "fp16", 65536.0)])
def test_allow_mix_precision_goes_by_the_hardware(monkeypatch, has_bf16, dtype, scale):
    monkeypatch.setattr("launcher.precision.levels.native_dtypes", lambda _: {"fp16": True, "bf16": has_bf16})
    amp = resolve_amp(AMPConfig(precision_mode="allow_mix_precision"), torch.device("cpu"))
    assert (amp.dtype, amp.init_scale) == (dtype, scale)


def test_a_gpu_without_bf16_is_refused(monkeypatch):
    monkeypatch.setattr(accelerator, "start_driver", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "V100")
    with pytest.raises(Refusal, match=r"(?s)bf16 on V100.*amp.dtype=fp16"):
        resolve_amp(AMPConfig.bf16(), torch.device("cuda"))


def test_moved_ops_change_dtype(precise, device):
    moves = OpMoves(low=["softmax"], fp32=["aten::tanh", "mm"], follow=["linear", "exp"], widest=["matmul"])
    x = torch.rand(2, 2, device=device)
    with precise(device=device, level="O1", ops=moves).forward():
        assert x.softmax(0).dtype == x.half().exp().dtype == half
        assert x.half().tanh().dtype == x.half().mm(x).dtype == (x.half() @ x).dtype == single
        assert F.linear(x, x, x[0]).dtype == single  # the addmm inside it is not cast either


@torch.library.custom_op("launcher_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_a_custom_op_can_be_moved(precise):
    x = torch.tensor([60000.0]).half()
    with precise(level="O1").forward():
        assert twice(x).isinf()
    with precise(level="O1", ops=OpMoves(fp32=["launcher_tests::twice"])).forward():
        assert twice(x).item() == 120000


def test_an_unknown_custom_op_is_refused_with_the_nearest(precise):
    with pytest.raises(Refusal, match="Did you mean launcher_tests::twice"):
        precise(level="O1", ops=OpMoves(fp32=["launcher_tests::twise"]))


@pytest.mark.parametrize(
    ("moves", "said"),
    [
        (OpMoves(fp32=["sofmax"]), "Did you mean softmax?"),
        (OpMoves(low=["cross_entropy"]), "Did you mean cross_entropy_loss?"),
        (OpMoves(fp32=["exp_"]), "in-place"),
        (OpMoves(low=["exp"], fp32=["aten::exp"]), "in both amp.ops.low and amp.ops.fp32"),
        (OpMoves(low=["batch_norm"]), "running statistics"),
        (OpMoves(low=["linalg_svd"]), "no usable fp16"),
    ],
)
def test_a_bad_move_is_explained(moves, said):
    (problem,) = op_lists.check_moves(moves)
    assert said in str(problem)


def test_sound_moves_pass():
    assert op_lists.check_moves(OpMoves(low=["softmax", "softmax", "mine::op"], fp32=["batch_norm"])) == []
