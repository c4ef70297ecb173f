import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher import AMPConfig
from launcher.checkpoint.upgrade import upgrade_entry
from launcher.precision.scale import LossScale

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
overflows = st.lists(st.booleans(), max_size=30)


def scales(amp, outcomes):
    scale, seen = LossScale.initial(amp), []
    for overflowed in outcomes:
        scale = scale.update(overflowed)
        seen.append(scale.value)
    return seen


@seeded
@given(overflows, st.integers(1, 5), st.sampled_from([2.0, 4.0]), st.sampled_from([0.5, 0.25]))
def test_it_moves_as_torchs_grad_scaler(outcomes, interval, growth, backoff):
    scaler, expected = torch.amp.GradScaler("cpu", 1024.0, growth, backoff, interval), []
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    for overflowed in outcomes:
        scaler.scale(weight.sum())
        weight.grad = torch.tensor([torch.inf if overflowed else 0.0])
        scaler.step(optimizer)
        scaler.update()
        expected.append(scaler.get_scale())
    moves = {"growth_factor": growth, "backoff_factor": backoff, "growth_interval": interval}
    assert scales(AMPConfig(True, init_scale=1024, min_scale=1e-30, max_scale=1e30, **moves), outcomes) == expected


@seeded
@given(overflows, st.integers(1, 3))
def test_it_stays_between_floor_and_ceiling(outcomes, hysteresis):
    amp = AMPConfig(True, init_scale=8, min_scale=2, max_scale=32, growth_interval=1, hysteresis=hysteresis)
    assert all(2 <= value <= 32 for value in scales(amp, outcomes))


def test_hysteresis_forgives_the_first_overflows():
    assert scales(AMPConfig(True, init_scale=16, hysteresis=2), [True, False, True, True, False]) == [16, 16, 8, 4, 4]


def test_a_static_scale_stays_but_counts_skips():
    scale = LossScale.initial(AMPConfig(True, dynamic_loss_scaling=False, init_scale=8, max_skips=2))
    assert not scale.update(True).update(False).update(True).exhausted
    assert scale.update(True).update(True).exhausted and scale.update(True).value == 8


def test_a_loss_that_is_not_finite_is_counted_and_leaves_the_scale():
    scale = LossScale.initial(AMPConfig(True, max_skips=2)).update(True, loss_is_finite=False)
    assert scale.value == 65536 and scale.update(True, loss_is_finite=False).exhausted


def test_a_saved_scale_counts_only_at_the_precision_that_gave_it():
    amp = AMPConfig(True)
    saved = LossScale(amp, 4.0, skips_in_a_row=9).state_dict()
    assert LossScale.restored(AMPConfig(True, max_skips=99), saved).value == 4
    for other in (AMPConfig(True, keep_fp32=["wo"]), AMPConfig(level="O2"), AMPConfig.bf16(), AMPConfig()):
        assert LossScale.restored(other, saved) == LossScale.initial(other)
    del saved["settings"]  # as in older checkpoints
    saved = upgrade_entry("learners", {"main": {"scheduler": None, "scale": saved}})["main"]["scale"]
    assert LossScale.restored(amp, saved).value == 4 and LossScale.restored(AMPConfig.bf16(), saved).value == 1
