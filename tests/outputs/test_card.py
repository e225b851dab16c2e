import re
import shutil

from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_ext.outputs.card import write_card
from hf_ext.outputs.merge import merge
from tests.outputs.finished import finished_run


def test_cards_name_the_base_data_recipe_and_results_and_their_code_runs(tmp_path, model_dir, chat_file, monkeypatch):
    run, _, _ = finished_run(tmp_path / "run", model_dir, chat_file, finetune_type="qlora", lora_r=4)
    merge(run.path)
    metrics = run.read_metrics()
    monkeypatch.chdir(tmp_path)
    for folder, loaded in ((run.final, "PeftModelForCausalLM"), (run.merged, "LlamaForCausalLM")):
        card = ModelCard.load(folder / "README.md")
        losses = [str(round(metrics[key], 4)) for key in ("eval_loss", "merged_eval_loss")]
        assert all(fact in card.text for fact in [model_dir.name, "chats.jsonl", '"lora_r": 4', "nf4", *losses])
        assert card.data.base_model is None and str(model_dir.parent) not in card.content
        names = {}
        exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names)
        assert type(names["model"]).__name__ == loaded


def test_hub_ids_become_metadata(tmp_path, model_dir, chat_file):
    run, _, _ = finished_run(tmp_path, model_dir, chat_file)
    datasets = ["org/chats", {"path": "org/more", "weight": 2}, str(chat_file)]
    run.write_recipe(run.read_recipe() | {"model_name_or_path": "org/base", "dataset": datasets})
    write_card(run.path)
    data = ModelCard.load(run.final / "README.md").data
    assert (data.base_model, data.datasets, data.library_name) == ("org/base", ["org/chats", "org/more"], "peft")


def test_the_users_text_stays_text(tmp_path, model_dir, chat_file):
    data = shutil.copy(chat_file, tmp_path / "<img src=x> | *a*.jsonl")
    run, _, _ = finished_run(tmp_path / "run", model_dir, data)
    run.write_recipe(run.read_recipe() | {"run_name": "\n```\n<script>"})
    write_card(run.path)
    html = MarkdownIt().enable("table").render(ModelCard.load(run.final / "README.md").text)
    assert "<td>&lt;img src=x&gt; | *a*.jsonl</td>" in html
    assert "<img" not in html and "<script" not in html


def test_a_card_that_the_user_has_edited_is_kept(tmp_path, model_dir, chat_file):
    run, _, _ = finished_run(tmp_path, model_dir, chat_file)
    card = run.final / "README.md"
    written = card.read_text()
    for edited in (written.replace("## Use", "## Licence\n\nMIT\n\n## Use"), written + "Thanks.\n", ""):
        card.write_text(edited)
        write_card(run.path)
        assert card.read_text() == edited
