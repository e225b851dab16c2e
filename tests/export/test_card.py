import json
import re
import shutil

import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_ext.export.card import write_card
from hf_ext.export.merge import merge
from hf_ext.export.push import push
from tests.export.finished import finished_run


def test_cards_name_the_base_data_recipe_and_results_and_their_code_runs(tmp_path, model_dir, chat_file, monkeypatch):
    run, _, _ = finished_run(tmp_path / "run", model_dir, chat_file, finetune_type="qlora", lora_r=4)
    merge(run.path)
    metrics = run.read_metrics()
    for folder, loaded in ((run.final, "PeftModelForCausalLM"), (run.merged, "LlamaForCausalLM")):
        card = ModelCard.load(folder / "README.md")
        losses = [str(round(metrics[key], 4)) for key in ("eval_loss", "merged_eval_loss")]
        assert all(
            fact in card.text for fact in ["a local model", "| source-1 | 46 | 2 |", '"lora_r": 4', "nf4", *losses]
        )
        assert card.data.base_model is None and str(model_dir.parent) not in card.content
        names = {}
        monkeypatch.chdir(folder)
        exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
        assert type(names["model"]).__name__ == loaded


def test_the_cards_code_stops_on_the_trained_end_of_turn(hub, tmp_path, model_dir, chat_file):
    base = shutil.copytree(model_dir, tmp_path / "base")
    for name in ("config.json", "generation_config.json"):
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {"eos_token_id": 7}))
    run, _, tokenizer = finished_run(tmp_path / "run", base, chat_file)
    push(run.path, "me/model")
    for card in ((run.final / "README.md").read_text(), hub.repos["me/model"].files["README.md"].decode()):
        code, names = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {}
        code = re.sub("path = .*", f"path = {str(run.final)!r}", code).replace("path/to/the/base", str(base))
        exec(code, names)
        forced = {"max_new_tokens": 4, "sequence_bias": [[[tokenizer.eos_token_id], 99.0]]}
        assert names["model"].generate(input_ids=torch.tensor([[5, 6]]), **forced).tolist() == [[5, 6, 2]]


def test_hub_ids_become_metadata(tmp_path, model_dir, chat_file):
    run, _, _ = finished_run(tmp_path, model_dir, chat_file)
    datasets = ["org/chats", {"path": "org/more", "weight": 2}, str(chat_file)]
    run.write_recipe(run.read_recipe() | {"model_name_or_path": "org/base", "dataset": datasets})
    write_card(run.path)
    data = ModelCard.load(run.final / "README.md").data
    assert (data.base_model, data.datasets, data.library_name) == ("org/base", ["org/chats", "org/more"], "peft")


def test_the_users_text_stays_text(tmp_path, model_dir, chat_file):
    run, _, _ = finished_run(tmp_path / "run", model_dir, chat_file)
    run.write_recipe(run.read_recipe() | {"pad_token": "\n```\n<script>", "dataset": "org/chats"})
    source = {"name": "<img src=x> | *a*", "examples": 1, "eval_examples": 0}
    run.update_run(name="<img src=y>\n# [a](b)", data={"sources": [source]})
    write_card(run.path)
    html = MarkdownIt().enable("table").render(ModelCard.load(run.final / "README.md").text)
    assert "<td>&lt;img src=x&gt; | *a*</td>" in html and "<h1>&lt;img src=y&gt; # [a](b)</h1>" in html
    assert "<img" not in html and "<script" not in html


def test_a_card_that_the_user_has_edited_is_kept(tmp_path, model_dir, chat_file):
    run, _, _ = finished_run(tmp_path, model_dir, chat_file)
    card = run.final / "README.md"
    written = card.read_text()
    for edited in (written.replace("## Use", "## Licence\n\nMIT\n\n## Use"), written + "Thanks.\n", ""):
        card.write_text(edited)
        write_card(run.path)
        assert card.read_text() == edited


def test_a_merged_folder_that_the_run_did_not_write_gets_no_card(tmp_path, model_dir, chat_file):
    run, _, _ = finished_run(tmp_path, model_dir, chat_file)
    shutil.copytree(model_dir, run.merged)
    write_card(run.path)
    assert not (run.merged / "README.md").exists()
