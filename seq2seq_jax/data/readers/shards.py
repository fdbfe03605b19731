"""Expands a path argument into its shards: the files that a glob matches, or a directory holds."""

import glob
import itertools
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from seq2seq_jax.data.readers.decompression import strip_compression_suffix
from seq2seq_jax.data.readers.tables import get_file_type
from seq2seq_jax.errors import UserError
from seq2seq_jax.log import pluralize
from seq2seq_jax.sorting import get_natural_sort_key

PathLike = str | os.PathLike[str]
# One table, or a file of sources and its line-aligned file of targets.
Shard = tuple[Path, ...]

_WILDCARD = re.compile(r"[*?]|\[.+?\]")
_URL = re.compile(r"(gs|s3|hf|https?)://")
_WORD = re.compile(r"[^\W\d_]+")
_WORD_OR_NUMBER = re.compile(r"[^\W\d_]+|\d+")
_SHARD_INDEX = re.compile(r"\d+-of-\d+[^.]*|\d+")  # A hub may append a hash.
# What dataset hubs, Spark and checksum tools write beside the shards.
_METADATA_NAME = re.compile(
    r"\..*|_[^.]*|(readme|licen[cs]e|citation)(\.(md|txt|rst|cff))?"
    r"|(dataset_(infos?|dict)|state)\.json|.*\.(crc|md5|sha1|sha256)|(md5|sha\d+)sums",
    re.IGNORECASE,
)
# The split that each word in a file name indicates.
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation", "newsdev"), "dev"),
    **dict.fromkeys(("test", "testing", "tst", "eval", "devtest", "newstest"), "test"),
}


def list_shards(files: PathLike | tuple[PathLike, ...]) -> list[Shard]:
    """Returns the shards of a corpus, in the order in which they are read.

    Args:
        files: An argument of `expand_path`, or two for line-aligned files, as "SOURCES,TARGETS" or
            as a tuple.

    Raises:
        UserError: `expand_path` fails, or the files of sources and of targets do not correspond.
    """
    paths = files if isinstance(files, tuple) else parse_paths(files)
    sides = [expand_path(path) for path in paths]
    if len(sides) == 2:
        _validate_alignment(paths, *sides)
    return list(zip(*sides, strict=True))


def list_files(files: PathLike | tuple[PathLike, ...]) -> list[Path]:
    """Returns all the files of `list_shards`. A path without a wildcard need not exist."""
    return [path for shard in list_shards(files) for path in shard]


def parse_paths(files: PathLike) -> list[Path]:
    """Returns the path of one table, or the two paths in "SOURCES,TARGETS", with globs unexpanded.

    A file name may itself contain a comma, so this takes the first split whose files all exist.
    """
    argument = os.fspath(files)
    if not argument:
        raise UserError("a file name is empty")
    _validate_not_url(argument)
    candidates = [[argument]]
    for index, character in enumerate(argument):
        if character == ",":
            candidates.append([argument[:index], argument[index + 1 :]])
    candidate_paths = [[Path(os.path.expanduser(name)) for name in names] for names in candidates]
    for paths in candidate_paths:
        if all(os.path.exists(path) or (_is_glob(path) and _match_glob(path)) for path in paths):
            return paths
    # The most likely reading gives the most useful error when it is opened.
    return candidate_paths[1] if argument.count(",") == 1 else candidate_paths[0]


def expand_path(argument: PathLike) -> list[Path]:
    """Returns the data files of a glob or a directory in natural sort order, or else the one path.

    A path that exists is never a glob. Hidden files and metadata, such as README.md, are omitted.

    Raises:
        UserError: There is no data file, or the files are not one corpus.
    """
    _validate_not_url(os.fspath(argument))
    path = Path(os.path.expanduser(argument))
    if os.path.isdir(path):
        files = _select_data_files(_match_glob(path / "*"))
        _validate_directory(path, files)
    elif _is_glob(path):
        files = _select_data_files(_match_glob(path))
        if not files:
            raise UserError(f"no data file matches {path}")
    else:
        return [path]
    _validate_single_split(path, files)
    _validate_no_compressed_copies(path, files)
    return files


def get_corpus_name(files: PathLike) -> str:
    """Returns a name for a corpus: the stem of its first path, without any wildcards."""
    path = parse_paths(files)[0]
    if not _is_glob(path):
        return strip_compression_suffix(Path(os.path.abspath(path))).stem
    parts = (*Path(os.path.abspath(path)).parent.parts, strip_compression_suffix(path).stem)
    names = (_WILDCARD.sub("", part).strip("-_./") for part in reversed(parts))
    return next(filter(None, names), "corpus")


def validate_disjoint_shards(train: object, *held_out: object) -> None:
    """Raises `UserError` if the glob or directory `train` includes a file of a `held_out` split."""
    if not isinstance(train, str | os.PathLike):
        return
    train_shards = list_shards(train)
    if len(train_shards) == 1:
        return
    train_files = {path.resolve() for shard in train_shards for path in shard}
    for split in held_out:
        for path in list_files(split) if isinstance(split, str | os.PathLike) else ():
            if path.resolve() in train_files:
                raise UserError(
                    f"{train} includes the held-out file {path}; move that file, or use a glob "
                    "that excludes it"
                )


def _is_glob(path: Path) -> bool:
    return bool(_WILDCARD.search(str(path))) and not os.path.exists(path)


def _match_glob(pattern: Path) -> list[Path]:
    """Returns the matches of `pattern`, whose existing directories are taken literally."""
    root = next(filter(os.path.isdir, pattern.parents), Path())
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return [root / match for match in matches]


def _select_data_files(paths: Sequence[Path]) -> list[Path]:
    # A broken link is kept, so that reading it reports the missing shard.
    files = {
        path for path in paths if not _METADATA_NAME.fullmatch(path.name) and not path.is_dir()
    }
    return sorted(files, key=lambda path: (get_natural_sort_key(str(path)), path))


def _validate_not_url(argument: str) -> None:
    if _URL.match(argument) and not os.path.exists(argument):
        raise UserError(
            f"cannot read {argument}: data must be in local files; download it, or mount its bucket"
        )


def _validate_directory(directory: Path, files: Sequence[Path]) -> None:
    """Raises `UserError` unless `files` have one type, which no file in a subdirectory has."""
    # A numeric suffix, as in corpus.001, is a shard index.
    file_types = sorted({re.sub(r"\d+", "*", get_file_type(path)) for path in files})
    if len(file_types) > 1:
        examples = [str(directory / f"*{suffix}*") for suffix in file_types if suffix]
        raise UserError(
            f"{directory} has files of several types ({', '.join(map(repr, file_types))}); select "
            f"one with a glob such as {shlex.quote(examples[0])}, or give line-aligned files as "
            "two globs, 'SOURCES,TARGETS'"
        )
    suffix = "".join(file_types)
    nested_files = _select_data_files(_match_glob(directory / "*" / "**" / f"*{suffix}*"))
    if nested_files:
        pattern = _suggest_glob(nested_files[0])
        raise UserError(
            f"{directory} has data files in subdirectories; select the files with a glob, such as "
            f"{shlex.quote(pattern)}, in which ** matches any directories"
        )
    if not files:
        raise UserError(f"the directory {directory} has no data file")


def _validate_single_split(path: Path, files: Sequence[Path]) -> None:
    """Raises `UserError` if the names of `files` indicate different splits."""
    names = _strip_common_directory(files)
    file_by_splits: dict[frozenset[str], Path] = {}
    for file, name in zip(files, names, strict=True):
        words = _WORD.findall(name.lower())
        splits = frozenset(_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD)
        file_by_splits.setdefault(splits or frozenset({"train"}), file)
    if len(file_by_splits) > 1:
        examples = list(file_by_splits.values())
        patterns = ", ".join(shlex.quote(_suggest_glob(file)) for file in examples)
        raise UserError(
            f"{path} has files of different splits, such as {examples[0].name} and "
            f"{examples[1].name}; give each split its own flag, with a glob: {patterns}"
        )


def _validate_no_compressed_copies(path: Path, files: Sequence[Path]) -> None:
    first_copies: dict[Path, Path] = {}
    for file in files:
        first_copy = first_copies.setdefault(strip_compression_suffix(file), file)
        if first_copy != file:
            raise UserError(
                f"{path} has both {first_copy} and {file}, so that shard would be read twice; "
                "remove one, or use a glob that matches only one"
            )


def _suggest_glob(file: Path) -> str:
    """Returns a glob for the files that differ from `file` only in their shard index."""
    name = strip_compression_suffix(file).name
    return str(file.with_name(_SHARD_INDEX.sub("*", name) + file.name.removeprefix(name)))


def _validate_alignment(
    paths: Sequence[PathLike], source_files: Sequence[Path], target_files: Sequence[Path]
) -> None:
    """Raises `UserError` unless the files of the two sides correspond by count and by name.

    Shards often have equal line counts, so those would not reveal a wrong pairing.
    """
    if len(source_files) != len(target_files):
        raise UserError(
            f"{paths[0]} has {pluralize(len(source_files), 'file')} but {paths[1]} has "
            f"{len(target_files):,}; line-aligned shards must be equally many"
        )
    source_ids = _extract_shard_ids(source_files)
    target_ids = _extract_shard_ids(target_files)
    for index, (source_id, target_id) in enumerate(zip(source_ids, target_ids, strict=True)):
        if not (source_id <= target_id or target_id <= source_id):
            raise UserError(
                f"{source_files[index]} would be aligned with {target_files[index]}, but their "
                "names do not correspond; is a shard missing on each side?"
            )


def _extract_shard_ids(files: Sequence[Path]) -> list[set[str]]:
    """Returns the words and numbers that distinguish the path of each file from the others."""
    names = [str(strip_compression_suffix(file)) for file in files]
    start = _count_common_prefix(names)
    suffix_length = _count_common_prefix([name[::-1] for name in names])
    shard_ids = []
    for name in names:
        tokens = _WORD_OR_NUMBER.findall(name[start : len(name) - suffix_length])
        shard_ids.append({token.lstrip("0") for token in tokens})
    common_tokens = set.intersection(*shard_ids)
    return [shard_id - common_tokens for shard_id in shard_ids]


def _count_common_prefix(names: Sequence[str]) -> int:
    """Returns the number of leading characters that all `names` share."""
    columns = zip(*names, strict=False)
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))


def _strip_common_directory(files: Sequence[Path]) -> list[str]:
    directory = os.path.commonpath([file.parent for file in files])
    return [os.path.relpath(file, directory or ".") for file in files]
