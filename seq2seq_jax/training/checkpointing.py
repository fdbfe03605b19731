"""`Progress`: the logged metrics and the state of early stopping, which each checkpoint stores."""

from typing import Any, NamedTuple

import msgspec

from seq2seq_jax.runs.checkpoints import CheckpointManager
from seq2seq_jax.training.train_step import StepMetrics

# One line of metrics.jsonl: "step", "split" and the metrics.
type MetricRow = dict[str, Any]

# Training stops after this many consecutive perfect evaluations, since dev cannot improve.
MAX_PERFECT_EVALUATIONS = 3


class MetricSums(NamedTuple):
    """Sums over the steps since the last logged row. `loss` is weighted by `target_count`."""

    step_count: float = 0.0
    gradient_norm: float = 0.0
    target_count: float = 0.0
    loss: float = 0.0


class Progress(msgspec.Struct):
    """The JSON part of a checkpoint. A field's `name=` is its key in saved checkpoints.

    Attributes:
        step: The number of steps completed.
        best_step: The step of the best evaluation.
        best_score: That evaluation's metric and loss, each signed so that higher is better.
        evaluations_since_best: What `patience` is compared with.
        perfect_evaluations: The number of consecutive evaluations with a perfect score.
        rows: All the logged metrics. The log is rewritten from them, so resuming repeats no row.
        sums: The train metrics that have not been logged yet.
        aux_loss_sums: The same for each auxiliary loss.
    """

    step: int = 0
    best_step: int = 0
    best_score: tuple[float, float] | None = msgspec.field(default=None, name="best")
    evaluations_since_best: int = msgspec.field(default=0, name="stale")
    perfect_evaluations: int = msgspec.field(default=0, name="perfect")
    rows: list[MetricRow] = []
    sums: MetricSums = MetricSums()
    aux_loss_sums: dict[str, float] = msgspec.field(default_factory=dict, name="sown")

    @property
    def has_checkpoint(self) -> bool:
        """Whether restored progress came from a checkpoint. Fine-tuning saves one at step 0."""
        return self.step > 0 or self.best_score is not None

    def add_steps(self, metrics: StepMetrics) -> None:
        """Accumulates the `metrics` of consecutive steps, which have a leading step axis."""
        # Add one step at a time, so that rounding does not depend on where training was stopped.
        for index in range(len(metrics.loss)):
            self.step += 1
            target_count = metrics.target_count[index]
            self.sums = MetricSums(
                step_count=self.sums.step_count + 1,
                gradient_norm=self.sums.gradient_norm + float(metrics.gradient_norm[index]),
                target_count=self.sums.target_count + float(target_count),
                loss=self.sums.loss + float(target_count * metrics.loss[index]),
            )
            for name, values in metrics.aux_losses.items():
                self.aux_loss_sums[name] = self.aux_loss_sums.get(name, 0.0) + float(values[index])

    def pop_train_metrics(self, schedule_values: dict[str, float]) -> dict[str, float]:
        """Returns the means since the last call, with `schedule_values`, and resets the sums."""
        sums = self.sums
        metrics = {
            "loss": sums.loss / sums.target_count,
            "gradient_norm": sums.gradient_norm / sums.step_count,
            **schedule_values,
            **{name: total / sums.step_count for name, total in self.aux_loss_sums.items()},
        }
        self.sums = MetricSums()
        self.aux_loss_sums = {}
        return metrics

    def update_best(
        self, metric: float, loss: float, *, is_lower_better: bool, is_perfect: bool = False
    ) -> None:
        """Records an evaluation at the current step. The loss breaks ties in the metric."""
        self.perfect_evaluations = self.perfect_evaluations + 1 if is_perfect else 0
        score = (-metric if is_lower_better else metric, -loss)
        if self.best_score is None or score > self.best_score:
            self.best_score = score
            self.best_step = self.step
            self.evaluations_since_best = 0
        else:
            self.evaluations_since_best += 1

    def get_best_metrics(self) -> dict[str, float]:
        """Returns the dev metrics of the best evaluation."""
        best_row = next(
            row for row in self.rows if row["step"] == self.best_step and row["split"] == "dev"
        )
        return {name: value for name, value in best_row.items() if name not in ("step", "split")}

    def is_finished(self, steps: int | None, patience: int) -> bool:
        """Returns whether the run has stopped early, or has `steps` steps and an evaluation."""
        assert steps
        is_complete = self.step >= steps and self.best_score is not None
        return is_complete or self.get_early_stop_reason(patience) is not None

    def get_early_stop_reason(self, patience: int) -> str | None:
        """Returns why training should stop early, or None. A `patience` of 0 never stops."""
        if not patience:
            return None
        if self.perfect_evaluations >= MAX_PERFECT_EVALUATIONS:
            return (
                f"dev was perfect in {self.perfect_evaluations} consecutive evaluations; "
                "set train.patience=0 to continue"
            )
        if self.evaluations_since_best >= patience:
            return (
                f"no improvement in {self.evaluations_since_best} evaluations "
                f"(train.patience={patience})"
            )
        return None


def read_progress(checkpoints: CheckpointManager) -> Progress:
    """Returns the progress of the latest intact checkpoint, if any. It modifies nothing."""
    return msgspec.convert(checkpoints.read_latest_progress() or {}, Progress)
