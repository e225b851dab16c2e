"""Pushes to the Hub: private unless told otherwise, retried, and of the model's own files only."""

import json
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hf_ext.console import say
from hf_ext.errors import RunError, UserError
from hf_ext.outputs.folder import OutputFolder
from hf_ext.outputs.model_files import holds_weights, model_files
from hf_ext.retry import describe, response_of, with_retries

T = TypeVar("T")

# How the client reports an HTML error page from the card check, and a failure inside its Xet uploader.
UPLOAD_FAILURES = (json.JSONDecodeError, RuntimeError)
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

    def upload(self, folder: Path, message: str) -> str:
        """Commit the model in `folder`, whole or not at all, and return the repo's address."""
        files = {path.relative_to(folder).as_posix(): path for path in model_files(folder)}

        def attempt() -> str:
            api, info = self._open()
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                CommitOperationAdd(name, path) for name, path in files.items()
            ]
            if "adapter_config.json" not in files:  # Loaders would prefer an earlier push's weights to these.
                earlier = {sibling.rfilename for sibling in info.siblings or []} - files.keys()
                operations += [CommitOperationDelete(name) for name in sorted(earlier) if holds_weights(name)]
            api.create_commit(info.id, operations, commit_message=message)
            return f"{api.endpoint}/{info.id}"

        return self._retried(attempt, f"The push to {self.id}")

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
    """Push a run's `final/` and `merged/`, each if it has a repo, or a bare model folder. Returns the addresses.

    What is None comes from recipe.json; naming either repo sets aside both of the recipe's.
    """
    run = OutputFolder(output_dir)
    bare = any(holds_weights(path.name) for path in model_files(run.path))
    settings = {} if bare else run.read_recipe()
    if repo_id is None and merged_repo_id is None:
        repo_id, merged_repo_id = settings.get("hub_model_id"), settings.get("hub_merged_model_id")
    private = settings.get("hub_private_repo", True) if private is None else private
    max_retries = settings.get("hub_max_retries", 5) if max_retries is None else max_retries
    if repo_id == merged_repo_id:
        raise UserError(
            f"The adapter and the merged model need a repo each, not both {repo_id}."
            if repo_id
            else f"{run.path} names no Hub repo. Give one with --hub_model_id user/model."
        )
    if repo_id and not bare:
        run.require_final()
    if merged_repo_id and not run.has_merged():
        raise UserError(f"{run.path} has no merged/. Write it with: hf-ext merge {shlex.quote(str(run.path))}")
    wanted = [(run.path if bare else run.final, repo_id), (run.merged, merged_repo_id)]
    uploads = [(folder, Repo(name, private, max_retries, token)) for folder, name in wanted if name]
    addresses = []
    for folder, repo in uploads:
        try:
            addresses.append(repo.upload(folder, "Upload the trained model"))
        except RunError as error:
            raise RunError(f"{error}\n{retry_advice(run.path, repo_id, merged_repo_id, private)}") from None
        if not bare:
            with suppress(OSError):  # A folder that is read-only can still be pushed.
                run.update_run(pushed_to=run.read_run().pushed_to | {repo.id: folder.name})
    return addresses


def retry_advice(folder: Path, repo_id: str | None, merged_repo_id: str | None, private: bool) -> str:
    flags = {
        "hub_model_id": repo_id,
        "hub_merged_model_id": merged_repo_id,
        "hub_private_repo": not private and "false",
    }
    words = [word for name, value in flags.items() if value for word in (f"--{name}", str(value))]
    return f"The model is whole on disk. To push it: {shlex.join(['hf-ext', 'push', str(folder), *words])}"
