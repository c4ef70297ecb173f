"""Fine-tuning on text of mixed length. As a program, it is one run of Transformers' Trainer on the folder's files."""

import argparse
import ast
import json
import random
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from launcher import Callback
from launcher.launch.cores import threads_per_slot
from scripts.bench.clock import after_launcher_steps
from scripts.bench.measure import LIMIT_SECONDS, on_device, print_table, running, spread

_BATCH, _TIMED_BATCHES, _CONTEXT, _MICRO_BATCH_TOKENS = 64, 4, 512, 1024
_TRAINER_MICRO_BATCH = 8  # its default
_SAMPLERS = ("sequential", "group_by_length", "batch_rebalance")
_MODEL = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 3, "num_attention_heads": 4}
_VOCABULARY = 4096
_RESULT = Path("result.json")


def lengths(flags: argparse.Namespace) -> None:
    """real tokens per second of recipe=finetune on docstrings of mixed length, beside Transformers' Trainer"""
    from transformers import training_args

    options = [name for name in _SAMPLERS if f'"{name}"' in (training_args.TrainingArguments.__doc__ or "")]
    if not options:
        sys.exit("This part needs Transformers 5, whose Trainer has train_sampling_strategy.")
    with tempfile.TemporaryDirectory() as folder:
        timed = _write_job(Path(folder), flags.repeats)
        median, mean = statistics.median(timed), statistics.mean(timed)
        print(f"{len(timed)} timed examples in batches of {_BATCH}. Tokens: median {median:.0f}, mean {mean:.0f}.")
        ours = [
            *("-m", "launcher", "recipe=finetune", "recipe.model=model", "recipe.data=pairs.jsonl", "report=false"),
            *("recipe.input_field=input", "recipe.validation_tokens=0", f"recipe.context={_CONTEXT}", "shuffle=false"),
            *(f"global_batch_size={_BATCH}", f"micro_batch_tokens={_MICRO_BATCH_TOKENS}", "slots=1", "amp=none"),
            *(f"device={flags.device}", f"+callbacks.clock._target_={__name__}:Clock"),
        ]
        commands = {f"finetune, micro_batch_tokens={_MICRO_BATCH_TOKENS}": ours}
        for option in options:
            name = "Trainer, defaults" if option == "sequential" else f"Trainer, {option}"
            commands[name] = on_device(flags.device, [__file__, option, flags.device, str(flags.repeats)])
        results = {name: _run(words, folder) for name, words in commands.items()}
    speeds = {name: [sum(timed) / each for each in result["seconds"]] for name, result in results.items()}
    first = statistics.median(next(iter(speeds.values())))
    print_table(
        ["tool", "real tokens/s", "finetune is so many times as fast", "first loss"],
        (
            [name, spread(own, 0), f"{first / statistics.median(own):.2f}", f"{results[name]['first_loss']:.4f}"]
            for name, own in speeds.items()
        ),
    )
    losses = [result["first_loss"] for result in results.values()]
    if max(losses) - min(losses) > 1e-3:
        sys.exit("The first losses differ, so the tools do not train on the same tokens.")


def _run(words: list[str], folder: str) -> dict[str, Any]:
    with running([sys.executable, *words], folder, threads_per_slot(1)) as process:
        process.wait(LIMIT_SECONDS)
    return json.loads(Path(folder, _RESULT).read_text())


def docstrings() -> Iterator[dict[str, str]]:
    """Each name in the top modules of Python's library, with its docstring."""
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                yield {"input": f"{node.name}:", "target": f" {text}"}


def _write_job(folder: Path, repeats: int) -> list[int]:
    """Writes a model, a batch to warm up, and the timed batches `repeats` times. Returns the lengths in those."""
    import tokenizers
    import transformers

    rows, bpe = list(docstrings()), tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator((row["target"] for row in rows), _VOCABULARY, show_progress=False, special_tokens=["<end>"])
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()), eos_token="<end>", pad_token="<end>"
    )
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    settings: dict[str, Any] = {"vocab_size": _VOCABULARY, "bos_token_id": None, "eos_token_id": 0, **_MODEL}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).save_pretrained(folder / "model")
    rows = random.Random(0).sample(rows, _BATCH * (1 + _TIMED_BATCHES))
    rows += rows[_BATCH:] * (repeats - 1)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [len(_example(tokenizer, row)["input_ids"]) for row in rows[_BATCH : _BATCH * (1 + _TIMED_BATCHES)]]


def _example(tokenizer: Any, row: dict[str, str]) -> dict[str, list[int]]:
    prompt, target = tokenizer.encode(row["input"]), [*tokenizer.encode(row["target"]), tokenizer.eos_token_id]
    return {"input_ids": prompt + target[:_CONTEXT], "labels": [-100] * len(prompt) + target[:_CONTEXT]}


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(Callback):
    """Times each round through the timed batches."""

    def on_start(self, model: Any) -> None:
        losses, marks = list[float](), list[float]()

        def after_step(loss: float) -> None:
            losses.append(loss)
            if (len(losses) - 1) % _TIMED_BATCHES == 0:
                marks.append(_now())
                seconds = [end - start for start, end in pairwise(marks)]
                _RESULT.write_text(json.dumps({"seconds": seconds, "first_loss": losses[0]}))

        after_launcher_steps(after_step)


def _run_trainer(sampler: str, device: str, repeats: int) -> None:
    """The first batch has a Trainer of its own, so that a sampler that sorts is timed on the same examples."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained("model")
    model, marks = transformers.AutoModelForCausalLM.from_pretrained("model"), list[float]()
    examples = [_example(tokenizer, json.loads(line)) for line in Path("pairs.jsonl").read_text().splitlines()]

    class Epochs(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            marks.append(_now())

        on_epoch_end = on_epoch_begin

    def train(data: Any, epochs: int) -> float:
        arguments = transformers.TrainingArguments(
            "trainer",
            use_cpu=device == "cpu",
            per_device_train_batch_size=_TRAINER_MICRO_BATCH,
            gradient_accumulation_steps=_BATCH // _TRAINER_MICRO_BATCH,
            num_train_epochs=epochs,
            train_sampling_strategy=sampler,
            save_strategy="no",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        return transformers.Trainer(model, arguments, collator, data, callbacks=[Epochs()]).train().training_loss

    first_loss = train(examples[:_BATCH], 1)
    train(examples[_BATCH : _BATCH * (1 + _TIMED_BATCHES)], repeats)
    seconds = [end - start for start, end in zip(marks[2::2], marks[3::2], strict=True)]
    _RESULT.write_text(json.dumps({"seconds": seconds, "first_loss": first_loss}))


if __name__ == "__main__":
    _run_trainer(sys.argv[1], sys.argv[2], int(sys.argv[3]))
