import json

from hf_ext.export.final import export_model
from hf_ext.export.parcel import pack
from tests.tiny import tiny_model


def test_a_config_loses_its_local_paths_and_keeps_labels_and_hub_ids_that_look_like_them(tmp_path):
    labels = {0: "NA", 1: "/people/person/nationality"}
    model = tiny_model(id2label=labels, tower_path="openai/clip", notes_dir=str(tmp_path), source=str(tmp_path))
    export_model(model, None, tmp_path / "model", writes=True)
    sent = pack(tmp_path / "model").files["config.json"]
    text = (sent if isinstance(sent, bytes) else sent.read_bytes()).decode()
    assert list(json.loads(text)["id2label"].values()) == list(labels.values())
    assert "openai/clip" in text and str(tmp_path) not in text
