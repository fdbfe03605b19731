"""Unrolls the recurrent scans of a long training run on a GPU.

There, a recurrent step is bound by kernel launches, and over a third of its kernels only count
iterations or stack residuals. An unrolled iteration does that once for several time steps.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from seq2seq_jax.ops.target import get_compile_target

# This factor doubles XLA's compile time. A factor of 12 makes it minutes.
UNROLL_FACTOR = 4
# By the compiled counts, a shorter run would not win back the compile time.
MIN_TRAIN_STEPS = 10_000

_unroll_factor = contextvars.ContextVar("unroll_factor", default=1)


@contextlib.contextmanager
def unroll_scans_for(train_step_count: int) -> Iterator[None]:
    """Unrolls the scans that are traced inside the context, if a run this long gains by it."""
    should_unroll = get_compile_target().platform == "gpu" and train_step_count >= MIN_TRAIN_STEPS
    with _unroll_factor.set(UNROLL_FACTOR if should_unroll else 1):
        yield


def get_unroll_factor(time_step_count: int) -> int:
    """Returns the `unroll` of a scan over `time_step_count` steps."""
    factor = _unroll_factor.get()
    # A loop of one iteration would be inlined together with the remaining steps.
    return factor if factor > 1 and time_step_count >= 2 * factor else 1
