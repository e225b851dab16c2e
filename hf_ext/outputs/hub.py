"""Pushes to the Hub."""

from pathlib import Path


def check_hub(repo_id: str, private: bool = True, token: str | None = None) -> None:
    """Raise UserError for a bad token, a bad name or a public repo. An outage is only reported."""
    raise NotImplementedError


def push(
    output_dir: str | Path,
    repo_id: str | None = None,
    merged_repo_id: str | None = None,
    *,
    private: bool | None = None,
    max_retries: int | None = None,
    token: str | None = None,
) -> list[str]:
    """Push `final/`, and `merged/` if it has a repo; return the addresses. What is None comes from recipe.json."""
    raise NotImplementedError
