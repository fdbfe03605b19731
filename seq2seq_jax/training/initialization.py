"""The state at step 0: random variables, or a warm start from those of another run."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from seq2seq_jax.array_types import PyTree, Variables
from seq2seq_jax.ops import xla_options
from seq2seq_jax.training.partitioner import copy_to_shardings, get_shardings
from seq2seq_jax.training.train_step import TrainState, TrainStep, split_seed

type InitFn = Callable[[PRNGKeyArray], Variables]


def init_variables(init_fn: InitFn, seed: ArrayLike, warm_start: Variables | None) -> Variables:
    """Returns the variables for `seed`: random ones, overlaid with any `warm_start`."""
    init_rng, _ = split_seed(seed)
    variables = init_fn(init_rng)
    return variables if warm_start is None else overlay_warm_start(variables, warm_start)


def overlay_warm_start(random_variables: Variables, warm_start: Variables) -> Variables:
    """Returns `warm_start`, extended to the structure and shapes of `random_variables`.

    New variables, such as LoRA's, stay random. An embedding or output layer may have grown: new
    tokens have the last ids, and are drawn around the mean of the others (Hewitt 2021). If they
    were drawn around zero, they could outscore all the tokens that the model knows.
    """
    saved_by_path = dict(jax.tree.leaves_with_path(warm_start))

    def overlay_array(path: tuple[object, ...], random: Array) -> Array:
        saved = saved_by_path.get(path, random)
        if saved.shape == random.shape:
            return saved  # The compiler then drops the random initializer.
        grown_axes = tuple(np.flatnonzero(np.subtract(random.shape, saved.shape)))
        noise = (random - random.mean()) / (2 * random.std() + 1e-9)
        noise *= saved.std(axis=grown_axes, keepdims=True)
        resized = saved.mean(axis=grown_axes, keepdims=True) + noise
        return jax.lax.dynamic_update_slice(resized, saved, (0,) * saved.ndim)

    return jax.tree.map_with_path(overlay_array, random_variables)


def jit_initializer(function: Callable[..., PyTree], **shardings: PyTree) -> jax.stages.Wrapped:
    """Jits a function that runs once, for which optimization would cost more than it saves."""
    options = xla_options.get_compiler_options(xla_backend_optimization_level=0)
    return jax.jit(function, compiler_options=options, **shardings)


class StateInitializer:
    """One compiled program that creates the initial state of any seed of a run.

    Args:
        train_step: Supplies the optimizer.
        init_fn: Returns random variables, given a key.
        init_carry: Returns the initial carry, given the variables; None if there is no carry.
        warm_start: Any seed's variables to fine-tune, for their shapes; or None.

    Attributes:
        abstract_state: The shapes and dtypes of a seed's state.
    """

    def __init__(
        self,
        train_step: TrainStep,
        init_fn: InitFn,
        init_carry: Callable[[Variables], PyTree] | None,
        warm_start: Variables | None,
    ) -> None:
        def init_state(seed: ArrayLike, warm_start: Variables | None) -> TrainState:
            variables = init_variables(init_fn, seed, warm_start)
            return train_step.init_state(variables, init_carry(variables) if init_carry else None)

        self._jit = functools.partial(jit_initializer, init_state)
        self._abstract_warm_start = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), warm_start
        )
        self._traced = self._jit().trace(np.uint32(0), warm_start)
        self.abstract_state: TrainState = self._traced.out_info

    def precompile(self, executor: Executor, target_state: TrainState) -> None:
        """Compiles on `executor`, for `Partitioner.get_abstract_seed_state`, on every host."""
        self._state_shardings = get_shardings(target_state)
        self._warm_start_shardings = None
        traced = self._traced
        # One device creates a state that is only replicated, since that compiles faster.
        if not all(
            sharding.is_fully_replicated and sharding.is_fully_addressable
            for sharding in jax.tree.leaves(self._state_shardings)
        ):
            self._warm_start_shardings = self._get_warm_start_shardings(target_state)
            jitted = self._jit(
                in_shardings=(None, self._warm_start_shardings), out_shardings=self._state_shardings
            )
            traced = jitted.trace(np.uint32(0), self._abstract_warm_start)
        self._executable = executor.submit(traced.lower().compile)

    def create_state(self, seed: int, warm_start: Variables | None) -> TrainState:
        """Returns the initial state, as global arrays. Every host calls it, after `precompile`."""
        if self._warm_start_shardings:
            warm_start = copy_to_shardings(warm_start, self._warm_start_shardings)
        state = self._executable.result()(np.uint32(seed), warm_start)
        sharded_state: TrainState = copy_to_shardings(state, self._state_shardings)
        return sharded_state

    def _get_warm_start_shardings(self, target_state: TrainState) -> PyTree:
        """Shards each array as the variable that it becomes, unless that variable has grown."""
        targets = dict(jax.tree.leaves_with_path(target_state.eval_variables))
        replicated = NamedSharding(get_shardings(target_state.step).mesh, P())

        def get_sharding(path: tuple[object, ...], saved: jax.ShapeDtypeStruct) -> PyTree:
            is_same_shape = path in targets and targets[path].shape == saved.shape
            return targets[path].sharding if is_same_shape else replicated

        return jax.tree.map_with_path(get_sharding, self._abstract_warm_start)
