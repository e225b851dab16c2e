import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys
from pathlib import Path

import hf_ext
from hf_ext.cli import main

package = Path(hf_ext.__file__).parent
assert package.parent == Path(sys.argv[1]), package
assert main(["run", "sft_qlora", "--model_name_or_path", sys.argv[2], "--max_steps", "1", "--deepspeed", "zero2"]) == 0

from hf_ext.engines import deepspeed_file

assert Path(deepspeed_file("zero3")) == package / "ds_configs" / "zero3.json"
"""


def test_the_installed_wheel_trains_a_bundled_recipe_from_an_empty_folder(model_dir, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}

    subprocess.run([sys.executable, "-c", SCRIPT, site, model_dir], cwd=empty, env=environment, check=True)
    listed = subprocess.check_output([site / "bin" / "hf-ext", "recipes"], cwd=empty, env=environment, text=True)

    assert "sft_qlora" in listed
    assert (site / "hf_ext" / "py.typed").exists()
    for name in ("final/adapter_model.safetensors", "report.html"):
        assert (empty / "outputs" / "sft_qlora" / name).exists()
