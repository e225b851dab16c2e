"""Things that go wrong on one rank and not on the other."""

import random
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hf_ext
from hf_ext.runner import inputs
from hf_ext.runner.loop import scoring
from hf_ext.step.rows.examples import Unsupported
from hf_ext.step.rows.plan import Plan
from hf_ext.system import ending, ranks
from hf_ext.trainer import workload
from tests.engines.oracle import ENGINES, RATE, Planned, assert_same_update, draw_rows, load_base, start_and_oracle
from tests.parity import pad
from tests.runner.faults import Fault
from tests.runner.forked import command, read, run, snapshot


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")
    return folder, start_and_oracle(folder, "lora", list(draw_rows(random.Random(5), 6, 2, steps=4)), 6, 0.5)[0]


@pytest.fixture
def settings(prepared, tmp_path):
    for name in ("before", "expected"):
        shutil.copytree(prepared[0] / name, tmp_path / name)
    return prepared[1] | {"output_dir": tmp_path / "run"}


class Impatient(Fault):
    def install(self):
        ending.SECONDS_TO_FOLLOW, ranks.SECONDS_APART = 2, 1


@dataclass
class FailsInStep(Fault):
    """Once, in the second layer, when the layers above it have their gradients if `backward`."""

    error: Exception | None = None
    backward: bool = True

    def on_train_begin(self, args, state, control, model=None, **kwargs):
        def fail(*_):
            error, self.error = self.error, None
            if error:
                raise error

        def watch(module, inputs, output):
            if module.training and state.global_step + 1 == self.step:
                output.register_hook(fail) if self.backward else fail()

        [module for name, module in model.named_modules() if name.endswith("mlp")][1].register_forward_hook(watch)


def out_of_memory(step, rank=1, **options):
    return FailsInStep(step, rank, torch.OutOfMemoryError("CUDA out of memory"), **options)


@dataclass
class Breaks(Fault):
    """A function of ours raises."""

    what: str = ""
    kind: type = ValueError

    def install(self):
        def fail(*args, **kwargs):
            raise self.kind("only here")

        owners = {"check_settings": workload, "prepare_pinned": inputs, "affordable": scoring}
        setattr(owners[self.what], self.what, fail)


class NoObjectsOverTheEnginesGroup(Fault):
    """On GPUs that group is NCCL's, and reading an object back from it makes the host wait for the device."""

    def on_step_begin(self, *args, **kwargs):
        gather = dist.all_gather_object

        def watched(values, value, group=None):
            assert group not in (None, dist.group.WORLD) and dist.get_backend(group) == "gloo"
            gather(values, value, group=group)

        dist.all_gather_object = watched


@pytest.mark.parametrize(("step", "backward"), [(1, True), (2, False)])
def test_under_ddp_all_ranks_repeat_a_step_that_filled_the_memory_of_one(settings, tmp_path, step, backward):
    faults = Planned(), out_of_memory(step, backward=backward), NoObjectsOverTheEnginesGroup()
    output = run(settings | {"ddp_find_unused_parameters": not backward}, *faults, ranks=2).ok().output
    assert output.count("Out of memory, so this step is repeated") == 1
    assert_same_update(tmp_path)


def test_ddps_static_graph_takes_several_micro_batches_a_step(settings, tmp_path):
    run(settings | {"ddp_static_graph": True}, Planned(plan=Plan(64, 512)), ranks=2).ok()
    assert_same_update(tmp_path)


def test_under_ddp_all_ranks_finish_on_the_stock_step_when_the_fast_one_cannot_run_on_one(settings, tmp_path):
    output = run(settings, Planned(), FailsInStep(2, 1, Unsupported("only here")), ranks=2).ok().output
    assert output.count("Using the stock step, because only here") == 1
    assert_same_update(tmp_path)


@pytest.mark.parametrize(("engine", "step", "rank"), [("zero3", 1, 1), ("fsdp", 3, 0)])
def test_a_sharded_run_that_is_out_of_memory_ends_and_goes_on_with_a_smaller_plan(
    settings, tmp_path, engine, step, rank
):
    settings |= ENGINES[engine] | {"save_steps": 2}
    failed = run(settings, Planned(), out_of_memory(step, rank), ranks=2)
    assert failed.status == 1 and "Traceback" not in failed.output
    assert failed.output.count("Out of memory") == 1 and "Run the same command again" in failed.output
    smaller = Plan(**read(tmp_path / "run/run.json")["plan"])
    assert failed.output.count(f"{smaller.estimated_MB:,} of") == 1  # The first plan took more.

    run(settings, Planned(), ranks=2).ok()
    followed = Plan(**read(tmp_path / "run/run.json")["plan"])
    assert (followed.token_budget, followed.checkpointed_layers) == (smaller.token_budget, smaller.checkpointed_layers)
    assert followed.estimated_MB == smaller.estimated_MB
    assert_same_update(tmp_path)


def test_running_out_of_memory_leaves_a_run_that_was_to_be_overwritten_as_it_was(settings, tmp_path):
    run(settings | {"max_steps": 1}).ok()
    before = snapshot(tmp_path / "run")
    settings |= {"fsdp": True, "overwrite_output_dir": True}
    failed = run(settings, Impatient(), out_of_memory(1), ranks=2)
    assert failed.status == 1 and failed.output.count("No smaller plan could be kept") == 1
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize(
    "fault", [Breaks(rank=2, what="prepare_pinned"), FailsInStep(2, 2, ValueError("only here"))], ids=["data", "step"]
)
def test_a_bug_on_one_rank_ends_all_and_its_traceback_is_printed_once(settings, fault):
    failed = run(settings | {"fsdp": True}, Planned(), Impatient(), fault, ranks=3)
    assert failed.status == 1
    assert failed.output.count("Traceback") == failed.output.count("ValueError: only here") == 1
    assert "On rank 2: Traceback" in failed.output


def test_all_ranks_take_the_stock_step_when_planning_finds_an_obstacle_on_one(settings, tmp_path):
    output = run(settings, Planned(), Breaks(rank=1, what="check_settings", kind=Unsupported), ranks=2).ok().output
    assert output.count("Using the stock step, because only here") == 1
    assert_same_update(tmp_path)


@pytest.mark.parametrize(
    "fault", [Breaks(rank=1, what="check_settings"), FailsInStep(2, 1, ValueError("only here"))], ids=["plan", "step"]
)
def test_under_ddp_a_bug_on_one_rank_is_no_reason_for_the_stock_step(settings, fault):
    failed = run(settings, Planned(), Impatient(), fault, ranks=2)
    assert failed.status == 1 and "stock step" not in failed.output
    assert failed.output.count("Traceback") == failed.output.count("ValueError: only here") == 1


def test_a_sharded_run_goes_on_when_the_samples_fail_on_one_rank(settings, tmp_path):
    settings |= {"fsdp": True, "eval_dataset": settings["dataset"], "eval_size": None}
    output = run(settings, Planned(), Breaks(rank=1, what="affordable"), ranks=2).ok().output
    assert output.count("Could not write the sample answers (ValueError: only here)") == 2  # before and after
    assert_same_update(tmp_path)


class FailsInSamples(Fault):
    def on_train_begin(self, args, state, control, model=None, **kwargs):
        def fail(module, inputs):
            raise ValueError("only here")

        next(module for name, module in model.named_modules() if name.endswith("mlp")).register_forward_pre_hook(fail)


def test_a_rank_that_fails_inside_a_sharded_pass_ends_the_run_instead_of_hanging_it(settings):
    settings |= {"fsdp": True, "eval_dataset": settings["dataset"], "eval_size": None}
    failed = run(settings, Planned(), Impatient(), FailsInSamples(rank=1), ranks=2)
    assert failed.status == 1 and failed.output.count("ValueError: only here") == 1
    assert "cannot finish a sharded pass" in failed.output


class WatchesEmbeddings(Fault):
    """Such a hook may add noise, which rules out shared prefixes and so changes how a step is dealt."""

    def on_step_end(self, args, state, control, model=None, **kwargs):
        if state.global_step == self.step:
            model.get_input_embeddings().register_forward_hook(lambda *_: None)


def test_a_hook_that_appears_on_one_rank_changes_the_step_of_all(tmp_path):
    rng = random.Random(0)
    opening = rng.choices(range(3, 300), k=100)
    ids = [opening + rng.choices(range(3, 300), k=rng.choice([3, 20])) for _ in range(16)]
    rows = [{"input_ids": row, "labels": row} for row in ids]
    settings, _ = start_and_oracle(tmp_path, "full", rows, 8, 0)
    plan = Plan(token_budget=192, share_prefixes=True)
    run(settings | {"fsdp": True}, Planned(plan=plan), WatchesEmbeddings(step=1, rank=1), ranks=2).ok()
    assert_same_update(tmp_path)


@dataclass
class UsersScript(Fault):
    """Runs in the command's place: the drop-in Trainer, on a process group that Accelerate starts."""

    folder: Path | None = None
    rows: list | None = None

    def install(self):
        keys = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
        keys |= {"per_device_train_batch_size": 2, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
        args = hf_ext.TrainingArguments(self.folder / "run", save_strategy="no", report_to="none", **keys)
        model, callbacks = load_base(self.folder / "base", "full"), [out_of_memory(2)] * (args.process_index == 1)
        trainer = hf_ext.Trainer(model, args, pad, self.rows, callbacks=callbacks)
        trainer.train()
        trainer.save_model(self.folder / "run/final")
        sys.exit()


def test_the_drop_in_trainer_repeats_a_step_on_all_ranks_one_of_which_was_given_no_label(tmp_path):
    rows = list(draw_rows(random.Random(1), 4, 2, steps=4))[:12]
    for row in rows[2:4] + rows[6:8]:
        row["labels"] = [-100] * len(row["labels"])
    start_and_oracle(tmp_path, "full", rows, 4, 0)
    output = command([], Planned(), UsersScript(folder=tmp_path, rows=rows), ranks=2).ok().output
    assert output.count("Out of memory, so this step is repeated") == 1
    assert_same_update(tmp_path)
