"""One repo on the Hub: private unless told otherwise, retried, and holding one model after an upload."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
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

from hf_ext.export.parcel import Parcel
from hf_ext.outputs.owned import CARD, is_signed
from hf_ext.system.console import say
from hf_ext.system.errors import RunError, UserError
from hf_ext.system.retry import describe, response_of, with_retries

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

    def upload(self, parcel: Parcel, message: str, sent_card: str | None = None) -> tuple[str, bool]:
        """Commit the model, whole or not at all. Returns the repo's address, and whether the card went too.

        A card there that hf_ext did not write stays, unless `sent_card` is its checksum.
        """

        def attempt() -> tuple[str, bool]:
            api, info = self._open()
            present = {entry.path for entry in api.list_repo_tree(info.id, recursive=True, revision=info.sha)}
            files, stale = dict(parcel.files), set(filter(parcel.displaces, present))
            earlier = self._download_card(api, info) if CARD in present else None
            if earlier is None or is_signed(earlier) or earlier == parcel.card or checksum(earlier) == sent_card:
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


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
