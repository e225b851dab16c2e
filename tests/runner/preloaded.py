"""What the fork server imports, so that no forked run has to."""

from importlib import import_module
from importlib.util import find_spec

from hf_ext.model.quantize import import_bitsandbytes_offline

import_bitsandbytes_offline()
for name in [
    *[
        "pytest",
        "hf_ext.run",
        "hf_ext.runner.start",
        "hf_ext.runner.train",
        "hf_ext.runner.deliver",
        "hf_ext.runner.inputs",
        "hf_ext.runner.loop.objective_runs",
    ],
    *["transformers.models.llama.modeling_llama", "torch.utils.tensorboard", "tests.runner.faults"],
    *filter(find_spec, ["deepspeed"]),
]:
    import_module(name)
