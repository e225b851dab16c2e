"""Complete saves and safe rotation for the drop-in trainers."""

import shutil
import uuid
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError

from hf_ext.export.adapter import Adapter, saves_embeddings
from hf_ext.model.pretrained import load_converted
from hf_ext.outputs.checkpoints import STAGING, STATE_KEY, Checkpoint, commit_staged, list_checkpoints, surplus
from hf_ext.system.attributes import replaced
from hf_ext.system.errors import RunError, is_disk_full
from hf_ext.system.ranks import however_long
from hf_ext.trainer.sharding import Sharding


class SafeCheckpoints(Sharding):
    """`checkpoint-N` appears once every rank has written its part, and only then does an older one go."""

    _staging = False
    _whole_steps: frozenset[int] = frozenset()  # whose checkpoints this trainer has written or loaded

    @property
    def run_state(self) -> dict[str, Any]:
        """Values that travel with the checkpoints, inside trainer_state.json."""
        return self.state.stateful_callbacks.setdefault(STATE_KEY, {})

    def add_to_checkpoint(self, folder: Path) -> None:
        """For subclasses: write more files before the checkpoint is sealed. Only the saving rank calls this."""

    def remove_checkpoint(self, checkpoint: Checkpoint) -> None:
        """All of the folder, as upstream does: callbacks add files that the manifest cannot know of."""
        shutil.rmtree(checkpoint.path, ignore_errors=True)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial=trial))
        checkpoint = Checkpoint(folder / f"checkpoint-{self.state.global_step}")
        # A run that goes on from stock Trainer's checkpoint shares its empty identity, and so rotates those too.
        resumed_at = getattr(self, "_initial_global_step", 0)
        self.run_state.setdefault("run_id", "" if resumed_at else uuid.uuid4().hex[:12])
        # The user's code may have a process group that is not the trainer's.
        waiting = however_long if self.args.world_size > 1 else nullcontext
        try:
            if self.args.should_save:
                commit_staged(folder)
            self.accelerator.wait_for_everyone()
            with replaced((self, "_staging", True)):
                super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            with waiting():
                self._commit(checkpoint)
        except Exception as error:
            if not (isinstance(error, OSError | RuntimeError | SafetensorError) or is_disk_full(error)):
                raise
            raise RunError(_abandon(checkpoint, error)) from error
        self.accelerator.wait_for_everyone()

        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint.path))
        with waiting():
            if self.args.should_save:
                self._whole_steps |= {resumed_at, checkpoint.step}
                limit, best = self.args.save_total_limit, self.state.best_model_checkpoint
                for old in surplus(checkpoint, limit, best, self._whole_steps):
                    self.remove_checkpoint(old)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        model = self.bare_model
        # Under ZeRO-1 and 2 a script may call this on one rank alone, so there only a checkpoint can gather.
        together = self.accelerator.is_fsdp2 or (self.deepspeed and (self._staging or self._is_zero3()))
        if not (together and isinstance(model, PeftModel)):
            return super().save_model(output_dir, _internal_call)
        # Upstream would gather the frozen base too, and take DeepSpeed's 16-bit copy of the adapter.
        self._save(output_dir, state_dict=Adapter(model, for_checkpoint=True).whole_tensors())
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        return None

    def _commit(self, checkpoint: Checkpoint) -> None:
        folder, state = checkpoint.path.parent, self.state
        staged = Checkpoint(folder / STAGING / checkpoint.path.name)
        # Upstream looked for the best checkpoint in the staging folder.
        best = folder / f"checkpoint-{state.best_global_step}"
        if state.best_global_step and (best == checkpoint.path or best.is_dir()):
            state.best_model_checkpoint = str(best)
        if self.args.should_save:
            if state.best_model_checkpoint:
                state.save_to_json(str(staged.state_file))
            self.add_to_checkpoint(staged.path)
            staged.seal(self.run_state["run_id"])
            commit_staged(folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled or not load_converted(self.bare_model, Path(resume_from_checkpoint)):
            with _reading_to_host(self.bare_model):
                super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        if sharded or not load_converted(self.bare_model, Path(str(self.state.best_model_checkpoint))):
            with _reading_to_host(self.bare_model):
                super()._load_best_model()

    def _get_output_dir(self, trial: Any) -> str:
        folder = super()._get_output_dir(trial)
        return str(Path(folder, STAGING)) if self._staging else folder

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._staging:  # The upload runs in the background, and the staged folder is about to move.
            super()._push_from_checkpoint(checkpoint_folder)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # At a limit of 1, upstream ends by deleting every checkpoint but the best: the newest, and other runs' too.
        with replaced((self.args, "save_total_limit", None)):
            return super()._finalize_training(*args, **kwargs)

    def _save(self, *args: Any, **kwargs: Any) -> None:
        # Upstream pickles the arguments, tokens included, into training_args.bin.
        changes: list[tuple[Any, str, Any]] = [(self.args, "hub_token", None)]
        if model_kwargs := getattr(self.args, "model_init_kwargs", None):
            public = {key: value for key, value in model_kwargs.items() if key != "token"}
            changes.append((self.args, "model_init_kwargs", public))
        model = self.bare_model
        if isinstance(model, PeftModel):
            # PEFT asks the Hub at every save whether the vocabulary has grown, and takes no answer to mean no.
            save = partial(model.save_pretrained, save_embedding_layers=saves_embeddings(model))
            changes.append((model, "save_pretrained", save))
        elif generation := getattr(model, "generation_config", None):
            # Once changed, it is refused for what many published ones have, such as a temperature without sampling.
            changes.append((generation, "_original_object_hash", hash(generation)))
        with replaced(*changes):
            super()._save(*args, **kwargs)


def _reading_to_host(model: Any) -> AbstractContextManager[None]:
    """PEFT reads an adapter onto "cuda", which is GPU 0 for every rank."""
    if not isinstance(model, PeftModel):
        return nullcontext()
    return replaced((model, "load_adapter", partial(model.load_adapter, torch_device="cpu")))


def _abandon(checkpoint: Checkpoint, error: Exception) -> str:
    """Give back the space that a failed save took, and say where things stand."""
    folder = checkpoint.path.parent
    free = shutil.disk_usage(folder).free // 2**20 if folder.is_dir() else 0
    staged = Checkpoint(folder / STAGING / checkpoint.path.name)
    if not staged.manifest:
        shutil.rmtree(staged.path.parent, ignore_errors=True)
    last = next((c.path.name for c in list_checkpoints(folder) if c.damage(read=False) is None), None)
    return (
        f"Could not write {checkpoint.path}: {error}. The disk had {free:,} MB free. "
        f"{f'{last} is whole' if last else 'There is no earlier checkpoint'}. If the disk is full, make room and "
        "run again."
    )
