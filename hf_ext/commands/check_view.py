"""Lay out `hf-ext check`'s findings for a terminal of 80 columns."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from hf_ext.commands.findings import Findings, Memory, Schedule
from hf_ext.commands.terminal import plain_console
from hf_ext.recipe.catalog import RECIPES
from hf_ext.recipe.objectives import Objective, objective_named
from hf_ext.report.excerpts import Span, shorten
from hf_ext.system.console import printable

LABEL_WIDTH = 10
CHART_WIDTH, CHART_HEIGHT = 60, 3
TRAINED, BAD = "bold green", "bold red"
LEGENDS = {
    "example": "The trained tokens look ",
    "pair": "The chosen answer looks ",
    "marked answer": "A good answer looks ",
    "prompt": "The model writes its own answers. What they are scored against looks ",
}
_BLOCKS = " ▁▂▃▄▅▆▇█"


def show(found: Findings) -> None:
    console = plain_console()
    in_color = console.color_system is not None and not console.no_color
    objective = objective_named(found.settings.get("objective"))
    trained, total = found.trainable_parameters, found.parameters
    sections = {
        "Settings": _settings(found),
        "Data": _data(found),
        "Lengths": _lengths(found),
        "Examples": _examples(found.examples, objective, in_color),
        "Steps": _steps(found.schedule, objective),
        "Model": [f"{trained:,} of {total:,} parameters are trained ({100 * trained / total:.3g}%)"],
        "Memory": _memory(found.memory),
    }
    page = Table.grid(Column(width=LABEL_WIDTH, style="bold cyan"), Column(overflow="fold"))
    for label, parts in sections.items():
        page.add_row(label, Group(*parts, ""))
    with console.capture() as capture:
        console.print(page)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()).rstrip())  # rich pads every line


def _settings(found: Findings) -> Iterator[RenderableType]:
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for key, value in found.settings.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for folder in (RECIPES.parent, Path.cwd()):
            text = text.removeprefix(f"{folder}/").replace(f'"{folder}/', '"')
        table.add_row(key, printable(text))
    yield table


def _data(found: Findings) -> Iterator[RenderableType]:
    for source in found.data.sources:
        weight = f", weight {source.weight:g}" if source.weight != 1 else ""
        yield Text.assemble((printable(source.name), "bold"), f"  {source.shape}{weight}")
        yield (
            f"  {source.rows:,} rows: {source.examples:,} examples of {source.tokens:,} tokens, "
            f"{source.eval_examples:,} held out"
        )
        counts = {"cut": source.cut, "dropped": source.dropped, "duplicated": source.duplicates}
        yield Text("  ") + Text(", ").join(Text(f"{n:,} {what}", "yellow" if n else "") for what, n in counts.items())
    yield f"{found.trained_share:.0%} of the tokens are trained, {found.shared_prefix_share:.0%} are in common prefixes"
    if found.data.template:
        yield f"Template: {printable(found.data.template)}"
    for key in ("system_prompt", "chat_template_kwargs"):
        if value := getattr(found.data.prompting, key, None):
            yield Text(printable(f"Saved as {key}: {shorten(json.dumps(value, ensure_ascii=False), 300)}"))
    for note in found.data.notes:
        yield Text(printable(note), "yellow")


def _lengths(found: Findings) -> Iterator[RenderableType]:
    lengths = found.data.lengths
    yield (
        f"shortest {lengths.shortest:,}, median {lengths.median:,}, 99% within {lengths.p99:,}, "
        f"longest {lengths.longest:,}; limit {found.data.max_length:,}"
    )
    repeat = max(1, CHART_WIDTH // len(lengths.histogram))
    counts = [count for _, count in lengths.histogram for _ in range(repeat)]
    yield from _bars(counts, f"{lengths.histogram[-1][0]:,} tokens")


def _examples(examples: list[list[Span]], objective: Objective, in_color: bool) -> Iterator[RenderableType]:
    def styled(text: str, trained: bool, bad: bool = False) -> Text:
        if in_color:
            return Text(text, BAD if bad else TRAINED if trained else "dim")
        return Text(f"⟪{text}⟫" if bad else f"⟦{text}⟧" if trained else text)

    bad: list[Text] = [Text(", one to avoid "), styled("like this", True, True)] if objective.ranks else []
    yield Text.assemble(LEGENDS[objective.example], styled("like this", True), *bad, ", and ↵ is a line break.")
    for example in examples:
        yield ""
        shown = example if len(example) <= 7 else [*example[:4], Span(" … more turns … ", False), *example[-3:]]
        yield Text().join(styled(printable(shorten(s.text, 300)).replace("\n", "↵"), s.trained, s.bad) for s in shown)


def _steps(schedule: Schedule, objective: Objective) -> Iterator[RenderableType]:
    epochs = f", {schedule.epochs:.3g} epoch{'s' * (schedule.epochs != 1)}" if schedule.epochs else ""
    yield f"{schedule.steps:,} steps of {schedule.examples_per_step:,} {objective.example}s{epochs}"
    warmup = f", {schedule.warmup_steps:,} steps of warm-up" if schedule.warmup_steps else ""
    yield f"learning rate {schedule.learning_rate:g}, {schedule.kind.replace('_', ' ')}{warmup}"
    rates = [schedule.curve[column * len(schedule.curve) // CHART_WIDTH][1] for column in range(CHART_WIDTH)]
    yield from _bars(rates, f"step {schedule.steps:,}")


def _memory(memory: Memory) -> Iterator[RenderableType]:
    where = f"each of {memory.devices} {memory.device}s" if memory.devices > 1 else f"the {memory.device}"
    yield Text.assemble(
        ("Fits", "bold green") if memory.fits else ("Does not fit", "bold red"),
        f": about {memory.estimated_MB:,} of {memory.budget_MB:,} MB on {where}, in {memory.precision}",
    )
    yield Text(", ".join(f"{part} {size:,}" for part, size in memory.parts_MB.items()), "dim")
    batch = f"{memory.token_budget:,} tokens a {'batch' if memory.stock_reason else 'micro-batch'}"
    yield Text(f"{batch}, {memory.checkpointed_layers} layers checkpointed", "dim")
    if memory.stock_reason:
        yield Text(printable(f"{memory.engine}, on the stock step, because {memory.stock_reason}"), "yellow")
    else:
        yield Text(f"{memory.engine}, on the fast step", "dim")
    if memory.host_MB:
        room = f" of {memory.host_budget_MB:,}" if memory.host_budget_MB else ""
        together = f", {memory.host_MB * memory.devices:,} MB in all" * (memory.devices > 1)
        yield f"Offloading takes about {memory.host_MB:,}{room} MB of host memory for each process{together}"
    if not memory.fits:
        smaller = "a smaller per_device_train_batch_size, " * bool(memory.stock_reason)
        yield (
            f"Try {smaller}a shorter max_length, qlora, or sharding with deepspeed zero3. "
            "To plan for another machine, add --gpus N and --max_memory_MB."
        )


def _bars(values: Sequence[float], right: str) -> Iterator[Text]:
    """Columns of block characters above an axis. A value above zero is never drawn as nothing."""
    eighths = [max(1, round((8 * CHART_HEIGHT - 4) * value / max(values))) if value else 0 for value in values]
    for row in reversed(range(CHART_HEIGHT)):
        blocks = "".join(_BLOCKS[min(8, max(0, level - 8 * row))] for level in eighths)
        yield Text(blocks, "blue")
    yield Text("1" + right.rjust(len(values) - 1), "dim")
