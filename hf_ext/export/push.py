"""Pushes to the Hub: private unless told otherwise, retried, and leaving one model in the repo."""

import hashlib
import json
import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    get_session,
    get_token,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from hf_ext.export.card import card_text
from hf_ext.export.parcel import Parcel, pack
from hf_ext.outputs.checkpoints import Checkpoint
from hf_ext.outputs.folder import OutputFolder, write_json
from hf_ext.outputs.owned import CARD, is_signed, read_json, signed
from hf_ext.system.console import say
from hf_ext.system.errors import RunError, UserError
from hf_ext.system.retry import describe, response_of, with_retries

T = TypeVar("T")

# How the client reports an HTML error page from the card check, and a failure inside its Xet uploader.
UPLOAD_FAILURES = (json.JSONDecodeError, RuntimeError)
SENT_CARDS = ".pushed_cards.json"  # for a repo, the checksum of the user's own card as it was last sent
LOG_IN = "Run `hf auth login`, or set HF_TOKEN."
REFUSALS: dict[int | None, str] = {
    400: "Check the repo's name.",
    401: f"The Hub does not accept the token. {LOG_IN}",
    403: "Use a token with write access to that user or organization, or a repo of your own.",
    404: "Check the user or organization in the repo's name.",
}


@dataclass
class Repo:
    """Where a model goes, and on what terms."""

    id: str
    private: bool = True
    max_retries: int = 5
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.id)
        except HFValidationError:
            raise UserError(
                f'"{self.id}" is no Hub repo name. Write it as "user/model", with letters, digits, "-", "_" and ".".'
            ) from None

    def check(self) -> None:
        def attempt() -> None:
            api, info = self._open()
            api.auth_check(info.id, write=True)

        self._retried(attempt, f"Checking {self.id}")

    def upload(self, parcel: Parcel, message: str, sent_card: str | None = None) -> tuple[str, bool]:
        """Commit the model, whole or not at all. Returns the repo's address, and whether the card went too.

        A card there that hf_ext did not write stays, unless `sent_card` is its checksum.
        """

        def attempt() -> tuple[str, bool]:
            api, info = self._open()
            present = {entry.path for entry in api.list_repo_tree(info.id, recursive=True, revision=info.sha)}
            files, stale = dict(parcel.files), set(filter(parcel.displaces, present))
            earlier = self._download_card(api, info) if CARD in present else None
            if earlier is None or is_signed(earlier) or earlier == parcel.card or _checksum(earlier) == sent_card:
                if parcel.card is None:
                    stale |= present & {CARD}  # It describes an earlier model.
                else:
                    files[CARD] = parcel.card
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(name, content) for name, content in files.items()),
                *(CommitOperationDelete(name) for name in sorted(stale)),
            ]
            try:
                api.create_commit(info.id, operations, commit_message=message, parent_commit=info.sha)
            except HfHubHTTPError as error:
                if error.response.status_code == 412:  # The card may be another by now.
                    raise RuntimeError("the repo changed during the upload") from None
                raise
            return f"{api.endpoint}/{info.id}", CARD in files

        return self._retried(attempt, f"The push to {self.id}")

    def _download_card(self, api: HfApi, info: ModelInfo) -> bytes:
        url = f"{api.endpoint}/{info.id}/resolve/{info.sha or 'main'}/{CARD}"
        response = get_session().get(url, headers=build_hf_headers(token=api.token), follow_redirects=True)
        hf_raise_for_status(response)
        return response.content

    def _open(self) -> tuple[HfApi, ModelInfo]:
        api = HfApi(token=self._token())
        info = api.model_info(api.create_repo(self.id, private=self.private, exist_ok=True).repo_id)
        if self.private and not info.private:
            raise UserError(
                f"{info.id} is a public repo, and pushes are private by default. Make it private, choose another "
                "name, or set hub_private_repo to false (private=False in HubPushCallback)."
            )
        return api, info

    def _token(self) -> str:
        token = (self.token or get_token() or "").strip()
        # The HTTP client would quote a malformed header in its error.
        if not token or not token.isascii() or not token.isprintable():
            raise UserError(f"Pushing to {self.id} needs a Hub token that may write. {LOG_IN}")
        return token

    def _retried(self, attempt: Callable[[], T], what: str) -> T:
        """UserError for what the Hub refuses, RunError for an outage."""
        try:
            return with_retries(attempt, what, self.max_retries, also=UPLOAD_FAILURES)
        except RunError:
            raise
        except Exception as error:  # The client's errors share no base class.
            response = response_of(error)
            status = response.status_code if response is not None else None
            detail = getattr(error, "server_message", None) if status in REFUSALS else None
            message = f"{what} failed ({describe(error)}{f': {detail}' if detail else ''})."
            message = message.replace(self._token(), "<token>")
            raise (UserError(f"{message} {REFUSALS[status]}") if status in REFUSALS else RunError(message)) from None


def check_hub(repo_id: str, private: bool = True, token: str | None = None) -> None:
    """Create the repo if need be. A bad token, a bad name or a public repo is a UserError; an outage is one line."""
    try:
        Repo(repo_id, private, 1, token).check()
    except UserError:
        raise
    except RunError as error:
        say(f"{error} Training goes on, and the push will try again.")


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
        return OutputFolder(folder).is_run() and not Checkpoint(folder).manifest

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
    edited = None if parcel.card is None or is_signed(parcel.card) else _checksum(parcel.card)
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


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def retry_advice(folder: Path, repo_id: str | None, merged_repo_id: str | None, private: bool) -> str:
    flags = {
        "hub_model_id": repo_id,
        "hub_merged_model_id": merged_repo_id,
        "hub_private_repo": not private and "false",
    }
    words = [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    return f"The model is whole on disk. To push it: {shlex.join(['hf-ext', 'push', str(folder), *words])}"
