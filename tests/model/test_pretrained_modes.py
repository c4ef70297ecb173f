"""The eval mode that `from_pretrained` leaves is not the user's choice."""

import copy

import pytest
from torch import nn

from launcher.model.modes import marking_pretrained_modes, start_training
from tests.toys import Net, column, printed


def from_pretrained():
    return nn.Sequential(nn.Linear(6, 6), nn.Dropout()).eval()


class UnderNewHead(Net):
    def build_model(self):
        return nn.Sequential(from_pretrained(), nn.Linear(6, 1))

    def loss(self, model, batch):
        return super().loss(model, batch), {"dropout": model[0][1].training}


@pytest.mark.parametrize("keep", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_pretrained_body_is_trained_with_its_dropout(train, keep):
    run = train(UnderNewHead(size=16), "validate.every=1", global_batch_size=8, slots=1, keep_eval_mode=keep)
    assert column(run, "dropout") == [not keep] * 2
    assert ("trained in eval mode" in printed(run)) == keep


def test_a_part_stays_in_eval_mode_if_the_user_says_so_or_if_it_is_not_trained():
    with marking_pretrained_modes():
        parts = {"copied": copy.deepcopy(from_pretrained()), "chosen": from_pretrained().eval()}
        parts |= {"frozen": from_pretrained().requires_grad_(False), "teacher": from_pretrained()}
        model = nn.ModuleDict(parts | {"partly": from_pretrained()})
        model["partly"][1].eval()
    start_training(model, lambda: {id(p) for name, p in model.named_parameters() if "teacher" not in name})
    assert [name for name, part in model.named_modules() if part.training] == [
        *("", "copied", "copied.0", "copied.1", "partly", "partly.0")
    ]


@pytest.mark.long
def test_a_model_of_transformers_under_lora():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    transformers.GPT2Model(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)).save_pretrained(
        "saved"
    )
    with marking_pretrained_modes():
        base = transformers.AutoModel.from_pretrained("saved")
        model = peft.get_peft_model(base, peft.LoraConfig(lora_dropout=0.1, fan_in_fan_out=True))
    assert not base.training
    start_training(model, lambda: set(map(id, model.parameters())))
    assert all(module.training for module in model.modules())
