import html
import json
import random
import re
import shutil
import subprocess

import pytest

from hf_ext.cli import main
from hf_ext.report.charts import MOST_POINTS, Line, chart
from hf_ext.report.page import write_report
from tests.commands.runs import ANSWERS, learned, train, write_chats
from tests.runner.forked import read

__all__ = ["learned"]

SCRIPT = "</pre><script>document.title = 'ran'</script>"
IMAGE = '"><img src=x onerror="document.title=1">'
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MEASURE = """<script id="probe">
const box = element => element.getBoundingClientRect();
document.body.textContent = JSON.stringify({
  title: document.title,
  foreign: document.querySelectorAll("script:not(#probe), img, link, iframe").length,
  text: [...document.querySelectorAll("pre")].map(pre => pre.textContent),
  overflow: document.documentElement.scrollWidth - innerWidth,
  charts: Object.fromEntries([...document.querySelectorAll("figure")].map(figure => [
    figure.querySelector("b").textContent,
    [...figure.querySelectorAll("polyline")].map(line => box(line).width / box(figure).width),
  ])),
});
</script>"""


@pytest.fixture(scope="module")
def marked_up(model_dir, tmp_path_factory):
    """A run on two sources, with markup in its data, a file's name and its settings."""
    folder = tmp_path_factory.mktemp("marked-up")
    files = [
        write_chats(folder / name, [(f"{text} {i}", text) for i in range(6)])
        for name, text in (("a.jsonl", SCRIPT), ("<img src=x>.jsonl", IMAGE))
    ]
    settings = {
        "dataset": list(map(str, files)),
        "eval_size": 6,
        "max_steps": 30,
        "logging_steps": 1,
        "run_name": SCRIPT,
    }
    return train(folder / "run", model_name_or_path=model_dir, eval_steps=15, examples_per_step=2, **settings)


def text_of(path):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", path.read_text())).split())


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.parametrize("width", [1200, 500])
def test_a_browser_draws_the_charts_and_markup_in_the_data_stays_text(width, marked_up, tmp_path):
    # Without the page's own policy the probe can run, and so could any script that had escaped from the data.
    page = re.sub('<meta http-equiv="Content-Security-Policy".*>', "", (marked_up / "report.html").read_text())
    (tmp_path / "page.html").write_text(page + MEASURE)
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    options += [f"--user-data-dir={tmp_path / 'profile'}", f"--window-size={width},900"]
    command = [BROWSER, *options, (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert seen["title"] == "run · hf_ext" and seen["foreign"] == 0
    assert SCRIPT in seen["text"] and IMAGE in seen["text"]
    lines = {"Loss": 4, "Learning rate": 1, "Gradient norm": 1, "Tokens a second": 1}
    assert {title: len(widths) for title, widths in seen["charts"].items()} == lines
    assert all(share > 0.4 for widths in seen["charts"].values() for share in widths)
    assert seen["overflow"] <= 0


def test_the_page_shows_the_runs_figures_answers_data_and_recipe(learned):
    text, metrics = text_of(learned / "report.html"), read(learned / "metrics.json")
    assert f"Finished LoRA of {read(learned / 'recipe.json')['model_name_or_path']} on faq.csv" in text
    assert f"Held-out loss {metrics['eval_loss']:.3f} {metrics['initial_eval_loss']:.3f} before" in text
    assert all(f"Reference {answer} Before" in text and f"After {answer}" in text for answer in ANSWERS.values())
    assert "faq.csv question_answer Rows 3 Examples 3" in text and "learning_rate 0.01" in text
    assert not re.search(r"src=|href=|url\(|@import", (learned / "report.html").read_text())


def test_an_unfinished_run_is_reported_from_its_log_with_its_nan_named(learned, tmp_path):
    run = shutil.copytree(
        learned, tmp_path / "run", ignore=shutil.ignore_patterns("metrics.json", "samples.json", "check*")
    )
    (run / "run.json").write_text(json.dumps(read(run / "run.json") | {"trained": False}))
    log = [{"step": 0, "eval_loss": 4.0}, {"step": 5, "loss": 3.0}, {"step": 6, "loss": float("nan")}]
    (run / "trainer_state.json").write_text(json.dumps({"global_step": 6, "max_steps": 60, "log_history": log}))
    text = text_of(write_report([run]))
    assert "At step 6 of 60" in text and "Training loss 3.000" in text and "not finite at step 6" in text
    (run / "trainer_state.json").unlink()
    assert "No loss has been logged yet" in text_of(write_report([run]))


def test_several_folders_give_one_comparison_with_their_differing_settings(learned, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, rate in (("slow", 0.001), ("fast", 0.1)):
        run = shutil.copytree(learned, tmp_path / name)
        (run / "recipe.json").write_text(json.dumps(read(run / "recipe.json") | {"learning_rate": rate}))
    assert main(["report", "slow", "fast"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == ["slow", "fast"] and ["Score", "after", "1.000", "1.000"] in lines
    assert lines[-2:] == [["learning_rate", "0.001", "0.1"], ["comparison.html"]]
    text = text_of(tmp_path / "comparison.html")
    assert "Settings that differ Key slow fast learning_rate 0.001 0.1 Answers" in text
    assert "slow runs fast runs" in text and "may not be comparable" not in text


def test_a_comparison_of_different_data_says_so(learned, marked_up, tmp_path):
    text = text_of(write_report([learned, marked_up], tmp_path / "both.html"))
    assert "may not be comparable" in text and f"Data of {marked_up}" in text


@pytest.mark.parametrize("seed", range(40))
def test_every_point_lies_within_its_charts_axes(seed):
    rng = random.Random(seed)
    steps, scale, spread = rng.choice([1, 2, 7, 5000]), 10 ** rng.uniform(-8, 8), rng.choice([0, 1e-6, 1])
    least = rng.choice([1, -0.5, -2])  # Rewards may be negative.
    points = [(step + 1, scale * (seed > 0) * (least + spread * rng.random())) for step in range(steps)]
    drawn = chart(rng.choice(["Loss", "Learning rate"]), [Line("", 0, points)], steps)
    [line] = drawn.lines
    assert len(line.points) <= MOST_POINTS and line.points[-1][0] == steps
    assert all(0 <= drawn.x.percent(x) <= 100 and 0 <= drawn.y.percent(y) <= 100 for x, y in line.points)
    assert 2 <= len(drawn.y.ticks) <= 7
