"""For `--monolingual`: the run that translates targets to sources.

It is an ordinary run in a subdirectory of the workdir, so repeating the command resumes it.
"""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import msgspec

from seq2seq_jax.config import Settings, flatten_settings
from seq2seq_jax.errors import UserError, require
from seq2seq_jax.log import log
from seq2seq_jax.runs.base import BaseRun
from seq2seq_jax.runs.directory import BACK_TRANSLATION_DIRECTORY, RunDirectory
from seq2seq_jax.runs.metadata import read_metadata
from seq2seq_jax.tasks.base import Dataset
from seq2seq_jax.tasks.registry import load
from seq2seq_jax.training.finetuning import DATA_SELECTION_PATHS, load_or_import_run
from seq2seq_jax.training.job import Job
from seq2seq_jax.training.resume import RunMismatchError, attribute_mismatch_to
from seq2seq_jax.training.settings_validation import allow_unused_settings
from seq2seq_jax.training.spec import TrainSpec

if TYPE_CHECKING:
    from seq2seq_jax.training.api import TrainArguments

# These describe the forward run's sources or data, so the reverse run has their defaults.
FORWARD_ONLY_PATHS = (
    "data.source_prefix",
    "data.cut_source",
    "data.lowercase",
    *DATA_SELECTION_PATHS,
)
_PLAIN_PAIRS = "pairs of texts, without features or --joint"


def validate_back_translation(arguments: TrainArguments, spec: TrainSpec) -> None:
    """Raises `UserError` unless `monolingual` and `reverse` suit the other arguments."""
    if arguments.monolingual is None:
        require(arguments.reverse is None, "--reverse", "--monolingual")
        return
    require(_has_plain_pairs(spec.settings), "--monolingual", _PLAIN_PAIRS)
    experiment = spec.experiment
    conflicts = {
        "--teacher": arguments.teacher,
        "--distributed": jax.process_count() > 1,
        "data.new_stems": spec.settings.data.new_stems,
        "data.match_case": spec.settings.data.match_case,
        "train.both_directions": spec.settings.train.both_directions,
        "Experiment.augment": experiment.augment,
        "Experiment.generate": experiment.generate,
        "Experiment.columns": experiment.columns,
    }
    for name, is_present in conflicts.items():
        if is_present:
            raise UserError(f"--monolingual cannot be combined with {name}")
    if spec.init_run and arguments.reverse is None:
        raise UserError("--monolingual requires --reverse=RUN when fine-tuning")


@dataclasses.dataclass(frozen=True)
class ReverseRunProvider:
    """The `ReverseTranslator` of a command. It trains the reverse run unless the user gave one.

    Attributes:
        arguments: Those of the forward run.
        spec: What they request.
        dataset: The real pairs.
        workdir: The directory of the forward run.
        create_job: `api.create_job`.
    """

    arguments: TrainArguments
    spec: TrainSpec
    dataset: Dataset
    workdir: RunDirectory
    create_job: Callable[[TrainArguments], Job]

    @property
    def directory(self) -> RunDirectory:
        return self._get_subdirectory("pairs")

    def load_run(self) -> BaseRun:
        arguments = self.arguments
        if arguments.reverse is not None:
            run = load_or_import_run("--reverse", arguments.reverse, arguments.experiment)
            require(_has_plain_pairs(run.settings), "--reverse", f"a run on {_PLAIN_PAIRS}")
            return run
        reverse_directory = self._get_subdirectory("reverse")
        if not self._is_resumed:
            return self._train_run(reverse_directory)
        if not reverse_directory.has_checkpoint():
            raise RunMismatchError(self.workdir, f"no reverse run in {reverse_directory}")
        return load(reverse_directory.name, arguments.experiment)

    def validate_can_translate(self) -> None:
        if self._is_resumed:
            raise RunMismatchError(self.workdir, "other back-translated data")

    @property
    def _is_resumed(self) -> bool:
        """Whether the forward run has started, so that its synthetic pairs must not change."""
        return not self.arguments.overwrite and self.workdir.has_checkpoint()

    def _get_subdirectory(self, name: str) -> RunDirectory:
        return self.workdir.get_subdirectory(BACK_TRANSLATION_DIRECTORY).get_subdirectory(name)

    def _train_run(self, directory: RunDirectory) -> BaseRun:
        log.info(f"back-translation: training the reverse run in {directory}")
        overrides = reverse_overrides(self.spec, has_default_data=self.arguments.train is None)
        with (
            tempfile.TemporaryDirectory() as data_directory,
            allow_unused_settings(overrides),
            attribute_mismatch_to(self.workdir),
        ):
            split_files: dict[str, Any] = self.dataset.write_reversed_splits(Path(data_directory))
            arguments = type(self.arguments)(
                experiment=self.arguments.experiment,
                workdir=directory.name,
                settings=overrides,
                overwrite=self.arguments.overwrite,
                cache_dir=self.arguments.cache_dir,
                **split_files,
            )
            job = self.create_job(arguments)
            # An interrupted `--overwrite` is resumed by repeating it, which must not start again.
            run, _ = job.train(overwrite=arguments.overwrite and not _is_saved(job))
        jax.clear_caches()
        log.info("back-translation: the reverse run has finished\n")
        return run


def _has_plain_pairs(settings: Settings) -> bool:
    data = settings.data
    return data.form == "pairs" and not (data.features or data.joint)


def reverse_overrides(spec: TrainSpec, has_default_data: bool) -> dict[str, Any]:
    """Returns the forward run's overrides, with the settings of its two sides swapped."""
    overrides = dict(spec.experiment.data_settings) if has_default_data else {}
    overrides |= spec.overrides
    values = flatten_settings(spec.settings)
    default_values = flatten_settings(Settings())
    overrides |= {path: default_values[path] for path in FORWARD_ONLY_PATHS}

    names = ["tokens", "min_count"]
    model = spec.settings.model
    if not (model.share_embeddings or model.has_copy_outputs):  # Otherwise one size is for both.
        names.append("vocabulary")
    for name in names:
        source_path = f"data.source_{name}"
        target_path = f"data.target_{name}"
        if values[source_path] != values[target_path]:
            overrides |= {source_path: values[target_path], target_path: values[source_path]}
    return overrides


def _is_saved(job: Job) -> bool:
    """Returns whether the job's directory holds a run with the same settings, data and code."""
    if not job.directory.has_checkpoint():
        return False
    saved = read_metadata(job.directory)
    return all(
        msgspec.json.encode(getattr(saved, name), order="sorted")
        == msgspec.json.encode(getattr(job.untrained_run.metadata, name), order="sorted")
        for name in ("settings", "data", "probe")
    )
