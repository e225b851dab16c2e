"""Decide which of a folder's models goes to which repo, and record what was sent."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from hf_ext.export.card import card_text
from hf_ext.export.parcel import Parcel, pack
from hf_ext.export.repo import Repo, checksum
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.outputs.folder import OutputFolder, write_json
from hf_ext.outputs.owned import CARD, is_signed, read_json, signed
from hf_ext.system.console import say
from hf_ext.system.errors import RunError, UserError

SENT_CARDS = ".pushed_cards.json"  # for a repo, the checksum of the user's own card as it was last sent


def push(
    output_dir: str | Path,
    repo_id: str | None = None,
    merged_repo_id: str | None = None,
    *,
    private: bool | None = None,
    max_retries: int | None = None,
    token: str | None = None,
) -> list[str]:
    """Push a run's `final/` and `merged/`, each if it has a repo, or one model's folder. Returns the addresses.

    What is None comes from recipe.json; naming either repo sets aside both of the recipe's.
    """
    path = Path(output_dir).expanduser()
    run, own = _run_of(path)
    settings = run.read_recipe() if run and own else {}
    bare = None if own else _pack_bare(path)
    if repo_id is None and merged_repo_id is None:
        repo_id = settings.get("hub_model_id") if "final" in own else None
        merged_repo_id = settings.get("hub_merged_model_id") if "merged" in own else None
    private = settings.get("hub_private_repo", True) if private is None else private
    max_retries = settings.get("hub_max_retries", 5) if max_retries is None else max_retries
    if not repo_id and not merged_repo_id:
        raise UserError(f"{path} names no Hub repo. Give one with --hub_model_id user/model.")
    if repo_id and merged_repo_id and (len(own) < 2 or _same_repo(repo_id, merged_repo_id)):
        raise UserError(
            f"The adapter and the merged model need a repo each, not both {repo_id}."
            if len(own) == 2
            else f"{path} is one model. Give it one repo, with --hub_model_id."
        )
    wanted = {"final": repo_id, "merged": merged_repo_id}
    if len(own) < 2:
        wanted = {own[0] if own else "": repo_id or merged_repo_id}
    repos = {model: Repo(name, private, max_retries, token) for model, name in wanted.items() if name}
    parcels = {"": bare} if bare else {model: _pack_run(run, model, repos[model]) for model in repos if run}
    addresses = []
    for model, repo in repos.items():
        _record(run, repo, None)  # A kill may fall between the commit and its record.
        try:
            addresses.append(_send(parcels[model], repo, run.path if run else path))
        except RunError as error:
            raise RunError(f"{error}\n{retry_advice(path, repo_id, merged_repo_id, private)}") from None
        _record(run, repo, model)
    return addresses


def _run_of(path: Path) -> tuple[OutputFolder | None, tuple[str, ...]]:
    """The run that `path` is or lies in, and which of that run's models it stands for."""

    def is_run(folder: Path) -> bool:
        return OutputFolder(folder).is_run() and not OutputFolder(folder).is_checkpoint()

    if is_run(path):
        return OutputFolder(path), ("final", "merged")
    for place in (Path(os.path.abspath(path)), path.resolve()):
        if is_run(place.parent):
            run = OutputFolder(place.parent)
            return run, (place.name,) if place == run.final or (place == run.merged and run.has_merged()) else ()
    return None, ()


def _pack_run(run: OutputFolder, model: str, repo: Repo) -> Parcel:
    if model == "final":
        run.require_final()
    elif not run.has_merged():
        raise UserError(f"{run.path} has no merged/. Write it with: hf-ext merge {shlex.quote(str(run.path))}")
    card = run.path / model / CARD
    ours = card.is_file() and is_signed(card.read_bytes())  # It is made anew, for this repo and by today's rules.
    return pack(run.path / model, signed(card_text(run, model == "merged", repo.id), "card") if ours else None)


def _pack_bare(folder: Path) -> Parcel:
    checkpoint = Checkpoint(folder)
    if checkpoint.run_id and (damage := checkpoint.damage()):
        raise UserError(f"{folder} is damaged: {damage}. Push another checkpoint.")
    return pack(folder)


def _send(parcel: Parcel, repo: Repo, home: Path) -> str:
    """The user's own card replaces what was sent of it before, as long as nobody has edited that on the Hub."""
    sent = read_json(home / SENT_CARDS)
    edited = None if parcel.card is None or is_signed(parcel.card) else checksum(parcel.card)
    address, card_went = repo.upload(parcel, "Upload the trained model", sent.get(repo.id) if edited else None)
    if card_went and edited:
        with suppress(OSError):
            write_json(home / SENT_CARDS, sent | {repo.id: edited})
    elif parcel.card is not None and not card_went:
        say(f"{repo.id} keeps its {CARD}, which hf_ext did not write. To send this model's, delete it and push again.")
    for note in parcel.notes:
        say(note)
    return address


def _record(run: OutputFolder | None, repo: Repo, model: str | None) -> None:
    """Note in run.json which of the run's models the repo holds, if any."""
    if run is not None:
        before = run.read_run().pushed_to
        now = {name: held for name, held in before.items() if not _same_repo(name, repo.id)}
        now |= {repo.id: model} if model else {}
        if now != before:
            with suppress(OSError):  # A folder that is read-only can still be pushed.
                run.update_run(pushed_to=now)


def _same_repo(first: str, second: str) -> bool:
    """Whether they may be: the Hub ignores case, and gives a name without a user to the token's."""
    short, long = sorted((first.lower(), second.lower()), key=len)
    return short in (long, long.partition("/")[2])


def retry_advice(folder: Path, repo_id: str | None, merged_repo_id: str | None, private: bool) -> str:
    flags = {
        "hub_model_id": repo_id,
        "hub_merged_model_id": merged_repo_id,
        "hub_private_repo": not private and "false",
    }
    words = [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    return f"The model is whole on disk. To push it: {shlex.join(['hf-ext', 'push', str(folder), *words])}"
