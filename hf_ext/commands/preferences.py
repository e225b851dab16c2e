"""For `hf-ext eval`: TRL's figures for each row, of a DPO or KTO run's model and of the model that it began with."""

from typing import Any

from peft import PeftModel, load_peft_weights, set_peft_model_state_dict
from trl.trainer.utils import use_adapter

from hf_ext.answers.ranking import Figures
from hf_ext.model.build import load_model
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.trained import model_arguments
from hf_ext.recipe.objectives import objective_named
from hf_ext.system.attributes import replaced
from hf_ext.trainer.dpo import DPOConfig, DPOTrainer
from hf_ext.trainer.kto import KTOConfig, KTOTrainer

TRAINERS: dict[str, Any] = {"dpo": (DPOTrainer, DPOConfig), "kto": (KTOTrainer, KTOConfig)}


def preference_figures(
    run: OutputFolder, model: Any, tokenizer: Any, args: Any, rows: dict[str, Any]
) -> dict[str, dict[str, list[Figures]]]:
    """Under "trained" and "base", for each data set of `rows`. `args` say how the base is held."""
    settings, start = run.read_recipe(), model_arguments(run)
    kind, config = TRAINERS[settings["objective"]]
    own = objective_named(settings["objective"]).settings(settings) | {"max_length": run.read_run().data["max_length"]}
    config = config(args.output_dir, use_cpu=args.use_cpu, bf16=False, router_aux_loss_coef=0.0, **own)
    reference = None if isinstance(model, PeftModel) else load_model(start, tokenizer, args)
    trainer = kind(model, reference, config, train_dataset=next(iter(rows.values())), processing_class=tokenizer)
    # TRL has taken a copy of the trained adapter for the reference.
    if start.adapter_name_or_path:
        set_peft_model_state_dict(model, load_peft_weights(start.adapter_name_or_path, "cpu"), "ref")
    elif reference is None and "ref" in model.peft_config:
        model.delete_adapter("ref")
    figures = {"trained": {name: trainer.example_figures(own) for name, own in rows.items()}}
    adapter = "ref" if start.adapter_name_or_path else None
    with use_adapter(model, adapter) if reference is None else replaced((trainer, "model", reference)):
        return figures | {"base": {name: trainer.example_figures(own) for name, own in rows.items()}}
