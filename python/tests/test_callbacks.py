"""A run with bad batches ends as one without them does, in a plain loop and in each framework."""

import copy
import csv
import math
import pickle

import accelerate
import lightning
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import surefoot.lightning
import surefoot.torch as optim
import surefoot.transformers
from support import assert_same, through_a_file
from surefoot import Guard

pytestmark = pytest.mark.filterwarnings("ignore")

GOOD = list(torch.randn(24, 16, 4, generator=torch.Generator().manual_seed(0)))
BATCHES = [*GOOD[:5], GOOD[0] * math.nan, *GOOD[5:20], GOOD[0] * 1e6, *GOOD[20:]]
METHODS = {
    "average": lambda params, guard: optim.AdamW(params, lr=0.01, guard=guard, average=0.8),
    "schedule-free": lambda params, guard: optim.AdamWScheduleFree(params, lr=0.01, guard=guard),
}
each_method = pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)


class Net(lightning.LightningModule):
    def __init__(self, make=None):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.layer, self.make = nn.BatchNorm1d(4), nn.Linear(4, 2), make
        self.evaluated = []

    def forward(self, x, return_loss=True):
        x = x.reshape(-1, 4)
        if not self.training:
            self.evaluated.append(self.layer.weight.detach().clone())
        return {"loss": (self.layer(self.norm(x)) - x[:, :2]).square().mean()}

    def training_step(self, batch):
        return self(batch)

    validation_step = training_step

    def configure_optimizers(self):
        optimizer, scheduler = scheduled(self, self.make)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def scheduled(model, make, max_norm=None):
    optimizer = make(model.parameters(), Guard(max_norm=max_norm, spike="skip"))
    return optimizer, optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def fit(model, optimizer, scheduler, batches, backward=torch.Tensor.backward):
    for batch in batches:
        optimizer.zero_grad()
        backward(model(batch)["loss"])
        optimizer.step()
        scheduler.step()
    optimizer.eval()
    return model.state_dict()


def clean(make, steps=24):
    model = Net()
    return fit(model, *scheduled(model, make, max_norm=0.5), GOOD[:steps])


@each_method
def test_a_plain_loop(make):
    model = Net()
    optimizer, scheduler = scheduled(model, make, max_norm=0.5)
    before = scheduler.state_dict()
    optim.RestoreBatchNorm(model, optimizer)
    assert optim.pause_on_skip(scheduler).state_dict() == before
    assert_same(fit(model, optimizer, scheduler, BATCHES), clean(make))
    assert through_a_file(scheduler.state_dict())["last_epoch"] == 24


def test_what_is_attached_can_be_copied_and_follows_a_load():
    model = Net()
    optimizer = optim.SGD(model.parameters(), guard=Guard())
    optim.RestoreBatchNorm(model, optimizer)
    scheduler = optim.pause_on_skip(optim.lr_scheduler.StepLR(optimizer, 1))
    assert isinstance(pickle.loads(pickle.dumps(scheduler)), type(scheduler))
    model.load_state_dict(trained := clean(METHODS["average"]))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(Net().state_dict())
    assert_same(fit(model, optimizer, scheduler, [GOOD[0] * math.nan]), trained)


def test_statistics_come_back_after_a_batch_that_the_optimizer_never_saw():
    model = Net()
    optimizer, scheduler = scheduled(model, METHODS["average"])
    optim.RestoreBatchNorm(model, optimizer)
    model(GOOD[0] * math.nan)
    assert fit(model, optimizer, scheduler, GOOD[:1])["norm.running_var"].isfinite().all()


def test_two_optimizers_share_the_statistics_and_a_restore_breaks_no_backward_pass():
    model = Net()
    often, rarely = (optim.SGD(it.parameters(), guard=Guard()) for it in (model.norm, model.layer))
    for optimizer in (often, rarely):
        optim.RestoreBatchNorm(model, optimizer)
    for batch in GOOD[:3]:
        model(batch)["loss"].backward()
        often.step()
    pending = model(GOOD[3])["loss"]
    model.layer.bias.grad.fill_(math.nan)
    rarely.step()
    pending.backward()
    assert model.norm.num_batches_tracked == 3


def test_a_lazy_layer_and_one_that_was_spoilt_before():
    lazy, spoilt = nn.LazyBatchNorm1d(affine=False), nn.BatchNorm1d(4)
    spoilt.running_mean.fill_(math.nan)
    model = nn.Sequential(lazy, spoilt)
    optim.RestoreBatchNorm(model, optimizer := optim.SGD(model.parameters(), guard=Guard()))
    for batch in (GOOD[0] * math.nan, *GOOD[:3]):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    assert lazy.num_batches_tracked == 3
    assert lazy.running_var.isfinite().all()


@each_method
def test_accelerate(make):
    accelerator, model = accelerate.Accelerator(cpu=True), Net()
    model, optimizer, scheduler = accelerator.prepare(model, *scheduled(model, make, max_norm=0.5))
    optim.RestoreBatchNorm(model, optimizer)
    optim.pause_on_skip(scheduler)
    assert_same(fit(model, optimizer, scheduler, BATCHES, accelerator.backward), clean(make))


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))


def hugging_face(folder, make, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        max_grad_norm=0.5,
        logging_steps=1,
        save_steps=13,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    model, logger = Net(), Logger()
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"x": it} for it in BATCHES],
        eval_dataset=[{"x": GOOD[0]}],
        optimizers=scheduled(model, make),
        callbacks=[logger, surefoot.transformers.SurefootCallback(monitor_every=10)],
    )
    trainer.train(resume)
    return trainer, logger.logs


@each_method
def test_the_trainer_of_transformers(make, tmp_path, capsys):
    trainer, logs = hugging_face(tmp_path, make, eval_strategy="steps", eval_steps=10)
    trainer.save_model(tmp_path / "final")
    assert_same(load_file(tmp_path / "final/model.safetensors"), clean(make))
    assert_same(load_file(tmp_path / "checkpoint-13/model.safetensors"), clean(make, 12))
    assert_same(trainer.model.evaluated[0], clean(make, 9)["layer.weight"])
    assert "layer.bias" in trainer.optimizer.optimizer.last_step.grad_norms
    assert (trainer.args.max_grad_norm, trainer.optimizer.optimizer.guard.max_norm) == (0.5, None)

    logs = [it for it in logs if "loss" in it]
    assert [at for at, it in enumerate(logs) if it["grad_clip"] == 0] == [5, 21]
    assert logs[0]["grad_clip"] == pytest.approx(0.5 / logs[0]["grad_norm"], rel=1e-5)
    assert [at for at, it in enumerate(logs) if "update_ratio/layer.weight" in it] == [0, 10, 20]
    assert logs[-1]["skipped_steps"] == trainer.state.log_history[-3]["skipped_steps"] == 2
    saved = torch.load(tmp_path / "checkpoint-13/training_args.bin", weights_only=False)
    assert saved.max_grad_norm == 0.5
    assert "update_ratio" not in capsys.readouterr().out

    resumed, _ = hugging_face(tmp_path / "again", make, resume=str(tmp_path / "checkpoint-13"))
    assert_same(resumed.model.state_dict(), clean(make))


def test_the_best_model_stays_loaded(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    make = METHODS["average"]
    trainer, _ = hugging_face(
        tmp_path, make, eval_strategy="steps", eval_steps=13, greater_is_better=True, **best
    )
    assert_same(trainer.model.state_dict(), clean(make, 12))


def with_lightning(folder, make, resume=None):
    checkpoints = [
        lightning.pytorch.callbacks.ModelCheckpoint(folder, name, save_top_k=-1, **options)
        for name, options in [
            ("{step}", {"every_n_train_steps": 13}),
            ("weights-{step}", {"every_n_train_steps": 14, "save_weights_only": True}),
        ]
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        gradient_clip_val=0.5,
        val_check_interval=10,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        logger=lightning.pytorch.loggers.CSVLogger(folder),
        callbacks=[surefoot.lightning.SurefootCallback(monitor_every=10), *checkpoints],
        enable_progress_bar=False,
        enable_model_summary=False,
    )

    class Halves(torch.utils.data.Dataset):
        def __len__(self):
            return 13

        def __getitem__(self, at):
            return BATCHES[13 * trainer.current_epoch + at]

    loaders = map(torch.utils.data.DataLoader, (Halves(), GOOD[:1]))
    trainer.fit(model := Net(make), *loaders, ckpt_path=resume)
    return trainer, model


@each_method
def test_lightning(make, tmp_path):
    trainer, model = with_lightning(tmp_path, make)
    assert_same(model.state_dict(), clean(make))
    assert_same(model.evaluated[0], clean(make, 9)["layer.weight"])
    for name, steps in [("step=13.ckpt", 12), ("weights-step=14.ckpt", 13)]:
        assert_same(torch.load(tmp_path / name)["state_dict"], clean(make, steps))
    assert "layer.bias" in trainer.optimizers[0].last_step.grad_norms
    assert trainer.gradient_clip_val == 0.5

    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [it["step"] for it in rows if it["grad_clip"] == "0.0"] == ["5", "21"]
    assert [it["step"] for it in rows if it["update_ratio/layer.weight"]] == ["0", "10", "20"]
    assert rows[-1]["skipped_steps"] == "2.0"

    _, resumed = with_lightning(tmp_path / "again", make, resume=tmp_path / "step=13.ckpt")
    assert_same(resumed.state_dict(), clean(make))


def test_a_step_that_lightnings_scaler_skips_counts_as_skipped():
    def fit_scaled(batches):
        scaler = torch.amp.GradScaler("cpu", init_scale=16)
        precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            plugins=[precision],
            logger=False,
            callbacks=[surefoot.lightning.SurefootCallback()],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model := Net(METHODS["average"]), torch.utils.data.DataLoader(batches))
        steps = trainer.lr_scheduler_configs[0].scheduler.last_epoch
        return (model.norm.running_var, steps), trainer.callback_metrics["skipped_steps"]

    found, skipped = fit_scaled([*GOOD[:2], GOOD[0] * 1e4, GOOD[2], GOOD[0] * math.nan])
    assert_same(found, fit_scaled(GOOD[:3])[0])
    assert skipped == 2
