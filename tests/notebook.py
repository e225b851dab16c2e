"""A sweep in a real Jupyter kernel: `python -m tests.notebook MODEL` prints its memory after each cell."""

import ast
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
from jupyter_client import KernelManager

ROOT = Path(__file__).parents[1]
SETUP = """
import time, pandas, transformers, hf_ext
frame, runs, steps = pandas.read_pickle({table!r}), [], []
keys = dict({keys!r}, dataset=frame, max_steps=3, examples_per_step=4, eval_size=4)

class AwaitsInterrupt(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            print("Interrupt me", flush=True)
            time.sleep(1.5)

class Steps(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        steps.append(state.global_step)
"""


def sweep_in_a_kernel(keys, table):
    """Three runs, a fourth that is interrupted and resumed, and `predict`."""
    kernel = KernelManager(transport="ipc", ip=os.path.join(tempfile.mkdtemp(), "kernel"))
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(env=os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": os.path.abspath("ipython")})
    client, megabytes = kernel.client(), []

    def cell(code, may_fail=False):
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or "".join(content.get("data", {}).values()))
            if "Interrupt me" in shown[-1]:
                kernel.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=show, timeout=600, stop_on_error=False)["content"]
        assert may_fail or reply["status"] == "ok", "\n".join(reply["traceback"])
        megabytes.append(psutil.Process(kernel.provisioner.pid).memory_info().rss // 2**20)
        return reply.get("ename") if may_fail else "".join(shown)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        cell(SETUP.format(keys=keys, table=str(table)))
        megabytes.clear()
        outputs = [cell(f"runs.append(hf_ext.train(keys, learning_rate={rate}))") for rate in (1e-4, 3e-4, 1e-3)]
        error = cell("hf_ext.train(keys, learning_rate=3e-3, callbacks=[AwaitsInterrupt()])", may_fail=True)
        cell("runs.append(hf_ext.train(keys, learning_rate=3e-3, callbacks=[Steps()]))")
        cell("answers = runs[-1].predict(frame[['prompt']][:2], max_new_tokens=8)")
        folders, steps, answers = ast.literal_eval(cell("print(([run.folder.name for run in runs], steps, answers))"))
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    found = {"folders": folders, "interrupted_by": error, "resumed_steps": steps, "answers": answers}
    return SimpleNamespace(**found, first_output=outputs[0], megabytes=megabytes[:-1])


if __name__ == "__main__":
    import pandas

    os.chdir(tempfile.mkdtemp())
    rows = [{"prompt": f"What is {n} plus {n}?", "completion": f"It is {2 * n}."} for n in range(24)]
    pandas.DataFrame(rows).to_pickle("table.pickle")
    for name, value in vars(sweep_in_a_kernel({"model_name_or_path": sys.argv[1]}, "table.pickle")).items():
        print(f"{name}: {value}")
