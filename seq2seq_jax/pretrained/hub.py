"""Read-only access to the Hugging Face hub: downloads, and the lookup of converted weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from seq2seq_jax.errors import UserError, describe_error, require_extra

if TYPE_CHECKING:
    from huggingface_hub import HfApi

CONVERSION_TITLE = "Adding `safetensors` variant of this model"
CONVERSION_AUTHOR = "SFconvertbot"


def download_files(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Downloads files into the hub client's cache, which Transformers shares.

    Args:
        repository: The model's name, as OWNER/NAME.
        revision: A branch, tag or commit, or None for the main branch.
        patterns: Globs for the files to download. Subdirectories are never downloaded.

    Returns:
        The directory of the snapshot, which is named after its commit.
    """
    with require_extra("huggingface_hub safetensors tokenizers"):
        from huggingface_hub import snapshot_download
    try:
        directory = snapshot_download(
            repository, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
        )
    except Exception as error:  # The hub client's errors have no common base class.
        raise UserError(
            f"there is no directory {repository}, and downloading a model of that name from the "
            f"hub failed: {describe_error(error)}"
        ) from None
    return Path(directory)


def find_conversion_commit(repository: str, commit: str) -> str | None:
    """Returns the commit that holds the pickled weights of `commit` as safetensors, or None.

    Many older models, such as OPUS-MT's, have safetensors only in a pull request by the hub's
    conversion bot. As in Transformers, a public repository's pull request counts only if the bot
    opened it, since anyone can open one with that title. No conversion is ever requested.
    """
    from huggingface_hub import HfApi

    api = HfApi()
    is_private = api.model_info(repository).private
    pull_requests = api.get_repo_discussions(
        repository, discussion_type="pull_request", discussion_status="open"
    )
    for pull_request in pull_requests:
        is_trusted = is_private or pull_request.author == CONVERSION_AUTHOR
        if pull_request.title != CONVERSION_TITLE or not is_trusted:
            continue
        head, parent, *_ = api.list_repo_commits(repository, revision=pull_request.git_reference)
        if _have_same_weights(api, repository, parent.commit_id, commit):
            return str(head.commit_id)
    return None


def _have_same_weights(api: HfApi, repository: str, first_commit: str, second_commit: str) -> bool:
    """Returns whether two commits have the same pickles, as after an edit of the model card."""
    if first_commit == second_commit:
        return True
    blob_ids = _list_pickle_blobs(api, repository, first_commit)
    return bool(blob_ids) and blob_ids == _list_pickle_blobs(api, repository, second_commit)


def _list_pickle_blobs(api: HfApi, repository: str, commit: str) -> dict[str, str | None]:
    """Returns the blob id of each pickled weights file, by path."""
    return {
        entry.path: getattr(entry, "blob_id", None)  # A directory has none.
        for entry in api.list_repo_tree(repository, revision=commit)
        if entry.path.startswith("pytorch_model")
    }
