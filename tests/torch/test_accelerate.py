"""Accelerate and the Transformers Trainer, each compared with itself before `patch_accelerate`.

One job makes every run, in processes of its own because the patch is global.
"""

import subprocess
import sys

import pytest
import torch

import dataloader as dl
from dataloader.torch import DataLoader, patch_accelerate
from tests.support.ranks import WORLDS, in_our_worker, on_ranks

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="workers are known by /proc"),
    pytest.mark.slow,
]

SIZE, BATCH = 27, 2  # the last step is short on one rank and on two


def row(index):
    return {"input_ids": torch.tensor([index, in_our_worker()]), "labels": index % 2}


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return row(index)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return map(row, range(worker.id, SIZE, worker.num_workers))


class Log(dict):
    """What each run saw, and under "ours" whether our workers made it."""

    def indices(self, input_ids):
        self.setdefault("ours", []).extend(input_ids[:, 1].tolist())
        return input_ids[:, 0].tolist()

    def read(self, loader):
        return [self.indices(batch["input_ids"]) for batch in loader]


def prepared(dataset, seed=0, config=None, **options):
    from accelerate import Accelerator, DataLoaderConfiguration

    torch.manual_seed(seed)
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=3,
        dataloader_config=DataLoaderConfiguration(**config or {}),
    )
    loader = DataLoader(dataset, batch_size=BATCH, num_workers=2, **options)
    return accelerator, accelerator.prepare(loader)


def accelerate_runs():
    from accelerate import skip_first_batches

    log = Log(gathered=[], synced=[], batches=[])
    accelerator, loader = prepared(Rows(), shuffle=True)
    for batch in loader:
        with accelerator.accumulate():
            log["synced"].append(accelerator.sync_gradients)
            log["batches"].append(log.indices(batch["input_ids"]))
            log["gathered"] += log.indices(accelerator.gather_for_metrics(batch["input_ids"]))
    log["next_epoch"] = log.read(loader)
    log["skipped"] = log.read(skip_first_batches(prepared(Rows(), shuffle=True)[1], 3))
    log["split"] = log.read(prepared(Rows(), config={"split_batches": True})[1])
    log["dispatched"] = log.read(prepared(Stream())[1])
    log["stream"] = log.read(prepared(Stream(), config={"dispatch_batches": False})[1])
    log["unordered"] = sorted(log.read(prepared(Rows(), in_order=False)[1]))
    return log


def trainer_runs(folder):
    import transformers as hf

    log = Log()

    def trainer(name):
        hf.set_seed(0)
        config = hf.BertConfig(
            vocab_size=SIZE,
            hidden_size=4,
            intermediate_size=4,
            num_hidden_layers=1,
            num_attention_heads=1,
        )
        model = hf.BertForSequenceClassification(config)
        seen = log[name] = []

        def watch(_, args, inputs):
            seen.append(log.indices(inputs["input_ids"]))
            return args, inputs | {"input_ids": inputs["input_ids"][:, :1]}  # without "ours"

        model.register_forward_pre_hook(watch, with_kwargs=True)
        arguments = hf.TrainingArguments(
            folder,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
            num_train_epochs=2,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            gradient_accumulation_steps=3,
            dataloader_num_workers=2,
            dataloader_pin_memory=False,
            save_steps=2,
        )
        return hf.Trainer(model, arguments, train_dataset=Rows())

    def weights(trainer):
        return trainer.model.classifier.weight.flatten().tolist()

    unbroken = trainer("train")
    unbroken.train()
    unbroken.accelerator.wait_for_everyone()
    resumed = trainer("resumed")
    resumed.train(str(folder / "checkpoint-2"))
    log["weights"], log["resumed_weights"] = weights(unbroken), weights(resumed)
    log["labels"] = trainer("predict").predict(Rows()).label_ids.tolist()
    return log


def stateful_runs(folder):
    log, config = Log(), {"use_stateful_dataloader": True}
    accelerator, loader = prepared(Rows(), config=config, shuffle=True)
    saves = {3: "early", len(loader) - 1: "one_left", len(loader): "none_left"}
    log["unbroken"] = []
    for step, batch in enumerate(loader, 1):
        log["unbroken"].append(log.indices(batch["input_ids"]))
        if name := saves.get(step):
            accelerator.save_state(folder / name)
    accelerator.wait_for_everyone()
    for name in saves.values():
        accelerator, loader = prepared(Rows(), seed=1, config=config, shuffle=True)
        accelerator.load_state(folder / name)
        log[name] = log.read(loader)
    try:
        prepared(Stream(), config=config)
    except dl.ConfigError as error:
        log["refusal"] = str(error)
    return log


def job(folder):
    before = {"accelerate": accelerate_runs(), "trainer": trainer_runs(folder / "before")}
    patch_accelerate()
    patch_accelerate()
    after = {"accelerate": accelerate_runs(), "trainer": trainer_runs(folder / "after")}
    return {"before": before, **after, "stateful": stateful_runs(folder / "stateful")}


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    return on_ranks(
        job, "from transformers import BertModel, Trainer", tmp_path_factory.mktemp("accelerate")
    )


@pytest.fixture(params=WORLDS, ids="{} ranks".format)
def ranks(request, worlds):
    return worlds[request.param]


@pytest.mark.parametrize("library", ["accelerate", "trainer"])
def test_the_patch_changes_only_who_makes_the_batches(ranks, library):
    for rank in ranks:
        before, after = dict(rank["before"][library]), dict(rank[library])
        assert set(before.pop("ours")) == {False}
        assert set(after.pop("ours")) == {True}
        assert after == before


def test_ranks_share_out_the_epoch_and_metrics_count_each_sample_once(ranks):
    seen = [index for rank in ranks for batch in rank["accelerate"]["batches"] for index in batch]
    assert set(seen) == set(range(SIZE))
    assert len(seen) == SIZE + len(ranks) - 1
    for rank in ranks:
        assert sorted(rank["accelerate"]["gathered"]) == list(range(SIZE))
        assert rank["trainer"]["labels"] == [index % 2 for index in range(SIZE)]


def test_gradients_are_synced_every_third_step_and_at_the_end(ranks):
    for rank in ranks:
        synced = [step for step, sync in enumerate(rank["accelerate"]["synced"], 1) if sync]
        assert synced == ([3, 6, 9, 12, 14] if len(ranks) == 1 else [3, 6, 7])


def test_resume_by_skipping(ranks):
    for rank in ranks:
        assert rank["accelerate"]["skipped"] == rank["accelerate"]["batches"][3:]
        assert rank["trainer"]["resumed"] == rank["trainer"]["train"][6:]
        assert rank["trainer"]["resumed_weights"] == rank["trainer"]["weights"]


def test_resume_from_saved_state(ranks):
    for log in (rank["stateful"] for rank in ranks):
        assert set(log["ours"]) == {True}
        assert log["early"] == log["unbroken"][3:]
        assert log["one_left"] == log["unbroken"][-1:]
        assert len(log["none_left"]) == len(log["unbroken"])


def test_state_of_a_stream_that_one_rank_reads_for_all_is_refused(ranks):
    for rank in ranks:
        assert ("dispatch_batches=False" in rank["stateful"].get("refusal", "")) == (len(ranks) > 1)


def test_no_framework_is_imported_until_used_and_a_missing_one_is_named():
    source = """import sys, dataloader.torch
print(sorted({"accelerate", "lightning", "transformers"} & set(sys.modules)))
sys.modules["accelerate"] = None
dataloader.torch.patch_accelerate()"""
    result = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert result.stdout == "[]\n"
    assert 'pip install ".[accelerate]"' in result.stderr.splitlines()[-1]
