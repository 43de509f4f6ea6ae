"""Hugging Face's `Trainer`, through `examples/finetune.py`, and Lightning."""

import json
import runpy
import sys
from pathlib import Path

import lightning
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import surefoot.torch as optim
from support import assert_same
from surefoot import Guard

FINETUNE = Path(__file__).parents[2] / "examples" / "finetune.py"
TEXT = "the quick brown fox jumps over the lazy dog and runs back again " * 40


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    """Runs the example on a tiny model of its own, and returns the output's folder."""
    words = {word: number for number, word in enumerate(sorted(set(TEXT.split())))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"vocab_size": len(words), "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    fast.save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT)
    monkeypatch.chdir(tmp_path)

    def run(output, *arguments):
        fixed = "text.txt --model model --context 16 --steps 20 --save-steps 10 --lr 0.01"
        monkeypatch.setattr(sys, "argv", ["", *fixed.split(), "--output", output, *arguments])
        runpy.run_path(str(FINETUNE), run_name="__main__")
        return tmp_path / output

    return run


@pytest.mark.parametrize("flags", [[], ["--bf16"], ["--lean"]])
def test_trainer_learns_and_resumes_exactly(finetune, flags, capsys):
    whole = finetune("whole", *flags)
    assert "peak memory: " in capsys.readouterr().out
    history = json.loads((whole / "checkpoint-20/trainer_state.json").read_text())["log_history"]
    assert history[1]["loss"] < 0.9 * history[0]["loss"]

    saved = torch.load(whole / "checkpoint-10/optimizer.pt", weights_only=True)
    if flags == ["--lean"]:
        assert {"exp_avg_8bit", "remainder"} <= saved["state"][0].keys()
    else:
        assert saved["param_groups"][0]["guard_counters"]["applied_in_a_row"] == 10
    resumed = finetune("resumed", *flags, "--resume", str(whole / "checkpoint-10"))
    assert not (resumed / "checkpoint-10").exists()
    assert_same(*(load_file(it / "model.safetensors") for it in (resumed, whole)))


@pytest.mark.parametrize(("context", "message"), [("9999", "fewer than"), ("17", "at most 16")])
def test_the_example_refuses_a_context_that_is_too_long(finetune, capsys, context, message):
    with pytest.raises(SystemExit):
        finetune("never", "--context", context)
    assert message in capsys.readouterr().err


class Regression(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.make = torch.nn.Linear(4, 2), make

    def training_step(self, batch):
        return (self.layer(batch) - batch[:, :2]).square().mean()

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=17)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(make, epochs=4, resume=None, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **options)
    model = Regression(make)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(32, 4), 8), ckpt_path=resume)
    return trainer, model.state_dict()


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_clips_schedules_and_resumes(tmp_path):
    def guarded(params):
        return optim.AdamW(params, guard=Guard(max_norm=0.1))

    _, expected = fit(torch.optim.AdamW, gradient_clip_val=0.1)
    torch.testing.assert_close(fit(optim.AdamW, gradient_clip_val=0.1)[1], expected)
    _, whole = fit(guarded)
    torch.testing.assert_close(whole, expected)

    fit(guarded, epochs=2)[0].save_checkpoint(tmp_path / "half.ckpt")
    assert_same(fit(guarded, resume=tmp_path / "half.ckpt")[1], whole)
