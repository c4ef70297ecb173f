"""Tensor files, and optimizer state that is read in another layout. No processes are needed."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from launcher import Refusal, TrainingError
from launcher.checkpoint import tensor_file
from launcher.checkpoint.init_from import load_initial_weights
from launcher.checkpoint.optimizer_state import read_pieces
from launcher.checkpoint.serialization import LARGE_STATE, StateReader, encode
from launcher.checkpoint.shards import SavedTensor, StoredShard
from launcher.checkpoint.tensor_file import TensorFile, write_tensors
from launcher.distributed.context import Context
from launcher.parallel.local_optimizer import LocalOptimizer
from launcher.parallel.slices import split_into_shards


def test_a_file_has_the_bytes_that_the_safetensors_library_writes(monkeypatch):
    monkeypatch.setattr(tensor_file, "_BLOCK_BYTES", 40)
    raw = torch.arange(96, dtype=torch.uint8).view(6, 16)
    names = "uint64 int64 float64 complex64 float32 uint32 int32 bfloat16 float16 uint16 int16 int8 uint8"
    names += " float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in names.split()}
    tensors |= {"größe": torch.tensor(1.5), "none": torch.zeros(0, 3), "mask": raw > 9, "turned": raw.float().T}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, "theirs", {"format": "pt"})
    write_tensors(Path("ours"), tensors, {"format": "pt"})
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()
    file = TensorFile(Path("theirs"))
    write_tensors(Path("again"), {name: SavedTensor.whole(file, name).read() for name in file.names}, file.metadata)
    assert Path("again").read_bytes() == Path("theirs").read_bytes()


def test_any_part_is_put_together_from_the_shards_that_have_it():
    whole = torch.arange(35.0).view(5, 7)
    boxes = {"a": ((0, 0), whole[:2]), "b": ((2, 0), whole[2:, :3]), "c": ((2, 3), whole[2:, 3:])}
    write_tensors(Path("file"), {name: values for name, (_, values) in boxes.items()}, {})
    shards = [StoredShard(TensorFile(Path("file")), name, offsets) for name, (offsets, _) in boxes.items()]
    part = torch.empty(3, 4, dtype=torch.float64)
    SavedTensor(whole.shape, whole.dtype, shards).read_into(part, (1, 2))
    assert torch.equal(part, whole[1:4, 2:6])
    with pytest.raises(Refusal, match="only some shards of a"):
        SavedTensor(whole.shape, whole.dtype, shards[:2]).read()


LAST, PLAIN = torch.channels_last, torch.contiguous_format


@pytest.mark.parametrize(
    ("before", "after"),
    [((3, PLAIN), (2, PLAIN)), ((3, LAST), (0, PLAIN)), ((3, LAST), (2, PLAIN)), ((0, PLAIN), (3, LAST))],
)
def test_optimizer_state_loads_on_other_ranks_and_in_another_memory_format(before, after):
    """A layout is a number of ranks (0 for an optimizer that is not sharded), and the memory format of the weights."""
    values = [torch.arange(300.0).view(5, 3, 4, 5), torch.tensor(7.0)]

    def ranks(count, memory_format):
        for shard in split_into_shards([300, 1], count) if count else [None]:
            gradients = [values[0].contiguous(memory_format=memory_format), values[1]]
            parameters = [torch.nn.Parameter(torch.zeros_like(each)) for each in gradients]
            optimizer, weights = torch.optim.Adam([{"params": parameters}]), [p.detach() for p in parameters]
            yield optimizer, LocalOptimizer(optimizer, weights, set(), shard), gradients, weights, shard

    def stepped(layout):
        for optimizer, local, gradients, *_ in ranks(*layout):
            local.set_gradients(gradients, [True, True])
            optimizer.step()
            yield local.state_pieces()

    saved = []
    for rank, pieces in enumerate(stepped(before)):
        write_tensors(Path(str(rank)), *encode(pieces))
        reader = StateReader(TensorFile(Path(str(rank))), "cpu", {}, LARGE_STATE)
        saved += reader.build(reader.tree, ".optimizers.main")
    for (_, local, _, weights, shard), expected in zip(ranks(*after), stepped(after), strict=True):
        local.load(read_pieces(saved, weights, shard), [{}])
        torch.testing.assert_close(local.state_pieces(), expected, rtol=0, atol=0, check_stride=True)


def test_init_from_takes_a_folder_of_hugging_face_shards_without_the_second_name_of_a_tied_weight():
    model = torch.nn.Sequential(torch.nn.Embedding(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    Path("hub").mkdir()
    save_file({"0.weight": torch.eye(2, dtype=torch.bfloat16)}, "hub/a.safetensors")
    save_file({"1.bias": torch.full([2], 3.0)}, "hub/b.safetensors", {"shards": "2", "left_out": "none"})
    index = Path("hub/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"0.weight": "a.safetensors", "1.bias": "b.safetensors"}}))
    load = partial(load_initial_weights, model, Path("hub"), Context(torch.device("cpu")))
    load()
    assert model(torch.tensor(1)).tolist() == [3, 4]

    Path("hub/b.safetensors").unlink()
    with pytest.raises(Refusal, match=r"b\.safetensors: No such file"):
        load()
    index.write_text(json.dumps({"weight_map": {"0.weight": "../a.safetensors"}}))
    with pytest.raises(Refusal, match=r"index\.json: it is damaged"):
        load()


def test_parts_of_two_versions_of_a_file_are_not_mixed(tmp_path):
    for name in ("best", "better"):
        write_tensors(tmp_path / name, {"w": torch.ones(2)}, {})
    opened = TensorFile(tmp_path / "best")
    (tmp_path / "better").replace(tmp_path / "best")
    with pytest.raises(TrainingError, match="was replaced while it was being read"):
        opened.read_into(torch.empty(2), "w", [0])
