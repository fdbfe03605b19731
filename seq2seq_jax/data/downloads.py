"""Public datasets, which are read from the data directory or downloaded from a pinned URL."""

import functools
import hashlib
import os
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from seq2seq_jax import atomic
from seq2seq_jax.data import cache
from seq2seq_jax.errors import UserError, build_choice_error
from seq2seq_jax.log import log

# Each line has a file's path in the data directory, its SHA-256 and its URL. Hosts limit the rate
# of requests, so the files of a large dataset have no URL. Their directory has a line instead, with
# its path, ending in a slash, and the URL of a tar archive.
REGISTRY_PATH = Path(__file__).with_name("public.txt")
# pooch waits 1 second before the first retry, 2 before the second, and so on.
RETRY_COUNT = 4

_DOWNLOAD_ERRORS = (OSError, ValueError, EOFError, tarfile.TarError, zlib.error)


class Registry(NamedTuple):
    """The SHA-256 of each file, and the URL of each file or directory that has one, by path."""

    hashes: dict[str, str]
    urls: dict[str, str]


def fetch(name: str, data_dir: str | os.PathLike[str] | None = None) -> Path:
    """Returns the path of a public file, after downloading it if necessary and verifying it.

    Args:
        name: The path in the registry, such as "cmudict/cmudict.dict".
        data_dir: The data directory. The default is $SEQ2SEQ_DATA, or else the user's cache.

    Raises:
        UserError: `name` is unknown, the local file has other content, or the download fails.
    """
    registry = read_registry(REGISTRY_PATH)
    if name not in registry.hashes:
        raise build_choice_error("public file", name, registry.hashes)
    data_dir = data_dir or os.environ.get("SEQ2SEQ_DATA") or cache.get_directory("data")
    data_directory = Path(data_dir).expanduser()
    path = data_directory / name
    if not path.is_file():
        _download_missing_file(name, data_directory, registry)
    elif _hash_bytes(path.read_bytes()) != registry.hashes[name]:
        # The user may have edited it, so it is not replaced.
        raise UserError(
            f"{path} differs from the published file; move it away, or pass it as --train"
        )
    return path


@functools.cache
def read_registry(path: Path) -> Registry:
    """Parses a file in the format of `REGISTRY_PATH`."""
    registry = Registry(hashes={}, urls={})
    for line in path.read_text("utf-8").splitlines():
        if line.startswith("#"):
            continue
        name, *fields = line.split()
        if not name.endswith("/"):
            registry.hashes[name] = fields[0]
        if "://" in fields[-1]:
            registry.urls[name] = fields[-1]
    return registry


def _download_missing_file(name: str, data_directory: Path, registry: Registry) -> None:
    path = data_directory / name
    dataset_prefix = name.partition("/")[0] + "/"
    dataset_directory = data_directory / dataset_prefix
    has_own_url = name in registry.urls
    url = registry.urls[name if has_own_url else dataset_prefix]
    log.info(f"downloading {url}")
    try:
        if has_own_url:
            _download(url, path, registry.hashes[name])
        else:
            member_hashes = {
                member.removeprefix(dataset_prefix): sha256
                for member, sha256 in registry.hashes.items()
                if member.startswith(dataset_prefix)
            }
            _download_archive(url, dataset_directory, member_hashes)
    except _DOWNLOAD_ERRORS as error:
        reason = _describe_download_error(error)
    else:
        if path.is_file():
            return
        reason = f"it has no {path.name} with the expected SHA-256"
    destination = f"that file at {path}" if has_own_url else f"its files in {dataset_directory}"
    raise UserError(
        f"could not download {url} ({reason}); run the same command again to resume, or put "
        f"{destination}, or pass --data_dir"
    )


def _download(url: str, path: Path, sha256: str | None) -> None:
    """Downloads `url` to `path` atomically."""
    import pooch  # It is slow to import, and rarely needed.

    pooch.get_logger().setLevel("WARNING")
    # `pooch.retrieve` does not retry.
    downloader = pooch.Pooch(
        path=path.parent,
        base_url="",
        registry={path.name: sha256},
        urls={path.name: url},
        retry_if_failed=RETRY_COUNT,
    )
    downloader.fetch(path.name)


def _download_archive(url: str, directory: Path, hashes: dict[str, str]) -> None:
    """Extracts from a tar archive the files in `hashes` that `directory` lacks.

    Members are matched by base name and verified individually. The archive has no hash of its own,
    because GitHub may compress the same files differently.
    """
    relative_paths = {PurePosixPath(name).name: name for name in hashes}
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=directory) as temporary_directory:
        archive_path = Path(temporary_directory, "archive")
        _download(url, archive_path, sha256=None)
        with tarfile.open(archive_path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                name = relative_paths.get(PurePosixPath(member.name).name)
                if name is None or (directory / name).exists():
                    continue
                member_file = archive.extractfile(member)
                assert member_file is not None
                content = member_file.read()
                if _hash_bytes(content) == hashes[name]:
                    (directory / name).parent.mkdir(parents=True, exist_ok=True)
                    with atomic.open_file(directory / name, is_shared=True) as output_file:
                        output_file.write(content)


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _describe_download_error(error: Exception) -> str:
    response = getattr(error, "response", None)
    if response is not None:
        return f"{response.status_code} {response.reason}"
    if type(error) is ValueError:  # pooch raises this for a hash mismatch.
        return "its SHA-256 is wrong"
    return getattr(error, "strerror", None) or type(error).__name__
