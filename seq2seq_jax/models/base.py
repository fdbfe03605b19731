"""The base classes of the modules, and the types that pass between a model's components."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jaxtyping import Array, ArrayLike, Bool, Float

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.models.layers import Dense
from seq2seq_jax.models.scan import scan_time
from seq2seq_jax.ops.sharding_types import MeshAwareModule

LAYER_OPTION_NAMES = ("dtype", "param_dtype", "kernel_init", "bias_init")

ProjectedStep = Float[Array, "batch projected"]
ProjectedSequence = Float[Array, "batch time projected"]


class Memory(NamedTuple):
    """The output of an encoder.

    Attributes:
        vectors: One vector per position, `[batch, source, features]`. It is zero at padding.
        mask: False at padding, `[batch, source]`. An encoder may shorten the sequence.
        context: One vector for the whole source, `[batch, features]`.
        state: The encoder's state after the last unpadded position. Pass it to the encoder as
            `state` to encode the next chunk of a stream.
    """

    vectors: Float[Array, "batch source memory"]
    mask: Bool[Array, "batch source"]
    context: Float[Array, "batch memory"]
    state: PyTree = None


class Reading(NamedTuple):
    """The output of a decoder, for one step or for all steps. It is the input of the head.

    Attributes:
        features: The output vectors, `[batch, features]` or `[batch, time, features]`.
        attention: The attention weights over the source, or None for a decoder without attention.
    """

    features: Float[Array, "*leading features"]
    attention: Float[Array, "*leading source"] | None = None


class BaseModule(MeshAwareModule, kw_only=True):
    """The base class of the library's modules, with Flax's usual keyword-only options.

    The options apply to the layers that a module creates, including its cells. A module that is
    passed to the constructor, such as an attention or an embedding, keeps its own options.

    Attributes:
        dtype: The dtype of the computation. By default, it is inferred from the inputs and the
            parameters.
        param_dtype: The dtype of the parameters.
        kernel_init: The initializer of every kernel.
        bias_init: The initializer of every bias.
    """

    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = nn.linear.default_kernel_init
    bias_init: Initializer = nn.initializers.zeros_init()

    # A module declares its capabilities as class attributes, such as `Head.stateful`. Overriding a
    # method can invalidate an inherited declaration, as overriding `__eq__` invalidates `__hash__`.
    # This maps each such method to the defaults of a subclass that overrides it.
    _capability_defaults: ClassVar[Mapping[str, Mapping[str, bool]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        parent = next(base for base in cls.__mro__[1:] if issubclass(base, BaseModule))
        for method_name, defaults in parent._capability_defaults.items():
            if getattr(cls, method_name) is not getattr(parent, method_name):
                for capability in defaults.keys() - vars(cls).keys():
                    setattr(cls, capability, defaults[capability])
        super().__init_subclass__(**kwargs)

    @nn.nowrap
    def make_dense(self, features: int, **overrides: Any) -> Dense:
        """Returns a `Dense` layer with this module's options, updated by `overrides`."""
        return Dense(features, **(self.get_layer_options() | overrides))

    @nn.nowrap
    def make_layer_norm(self, name: str | None = None) -> nn.LayerNorm:
        """Returns an `nn.LayerNorm` with this module's dtypes."""
        return nn.LayerNorm(dtype=self.dtype, param_dtype=self.param_dtype, name=name)

    @nn.nowrap
    def get_layer_options(self) -> dict[str, Any]:
        """Returns the options that differ from their defaults, to pass to a submodule."""
        defaults = {field.name: field.default for field in dataclasses.fields(BaseModule)}
        options = {name: getattr(self, name) for name in LAYER_OPTION_NAMES}
        return {name: value for name, value in options.items() if value is not defaults[name]}

    @nn.nowrap
    def get_compute_dtype(self, inputs: ArrayLike) -> Dtype:
        """Returns the dtype in which this module computes on `inputs`."""
        return self.dtype or jnp.result_type(inputs, self.param_dtype)


class Decoder(BaseModule):
    """The base class of decoders. A subclass defines `start` and `recur`.

    One step function serves training, scoring and every search:

    ```text
    constants, state = start(memory, max_len)
    state, output_t  = recur(constants, state, project(x_t))
    ```

    Every array in `state` is batch-first. `constants` is separate from `state`, so that beam
    search reorders only the arrays that change.

    Attributes:
        feedback: A class attribute: whether the previous output is the decoder's input. If false,
            the inputs have 0 features.
        parallel: A class attribute: whether `unroll` computes all steps in parallel. Teacher
            forcing then calls `start` with `max_len=0`.
        accepts_segments: A class attribute: whether `unroll` has the keyword arguments `mask` and
            `segments`, which describe the target's padding and any packed examples.
    """

    feedback: ClassVar[bool] = True
    parallel: ClassVar[bool] = False
    accepts_segments: ClassVar[bool] = False

    @property
    def attends(self) -> bool:
        """Whether the decoder's outputs include attention weights."""
        return False

    @property
    def reads_memory(self) -> bool:
        """Whether the decoder's outputs depend on the encoder's."""
        return True

    @staticmethod
    def output_length(source_length: int) -> int | None:
        """Returns the fixed number of output tokens, or None if the output ends at EOS."""
        return None

    def start(self, memory: Memory, max_len: int, train: bool = False) -> tuple[PyTree, PyTree]:
        """Prepares to decode a batch.

        Args:
            memory: The encoder's output.
            max_len: The maximum number of steps, for a state that grows, such as a KV cache.
            train: Whether to apply dropout.

        Returns:
            The constants and the initial state.
        """
        raise NotImplementedError

    def project(self, x: Float[Array, "*leading input"]) -> Float[Array, "*leading projected"]:
        """Returns the input projection, which needs no state and so runs outside the scan."""
        return x

    def recur(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep
    ) -> tuple[PyTree, Reading]:
        """Computes one decoder step.

        Args:
            constants: The constants from `start`.
            state: The state before the step.
            projected: The result of `project` for this step's input.

        Returns:
            The new state and the step's output.
        """
        raise NotImplementedError

    def step(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep, train: bool = False
    ) -> tuple[PyTree, Reading]:
        """Computes `recur` with the dropout of `unroll`, if `train` is true.

        Scheduled sampling and minimum risk training differentiate this method.
        """
        if train and self.parallel:
            return self._unroll_one_step(constants, state, projected, train)
        return self.recur(constants, state, projected)

    def unroll(
        self, constants: PyTree, state: PyTree, projected: ProjectedSequence, train: bool = False
    ) -> tuple[PyTree, Reading]:
        """Computes all steps with teacher forcing. The default is a scan of `recur`.

        Args:
            constants: The constants from `start`.
            state: The state before the first step.
            projected: The result of `project` for all inputs, `[batch, time, ...]`.
            train: Whether to apply dropout.

        Returns:
            The state after the last step, and the outputs of all steps.
        """

        def run_step(decoder: Decoder, state: PyTree, x: ProjectedStep) -> tuple[PyTree, Reading]:
            return decoder.recur(constants, state, x)

        return scan_time(run_step, self, state, projected)

    def __call__(
        self, memory: Memory, xs: Float[Array, "batch time input"], train: bool = False
    ) -> Reading:
        """Decodes with teacher forcing.

        Args:
            memory: The encoder's output.
            xs: The embedded decoder inputs, `[batch, time, features]`.
            train: Whether to apply dropout.

        Returns:
            The outputs of all steps.
        """
        max_len = 0 if self.parallel else xs.shape[1]
        constants, state = self.start(memory, max_len, train)
        _, outputs = self.unroll(constants, state, self.project(xs), train)
        return outputs

    @nn.nowrap
    def _unroll_one_step(
        self, constants: PyTree, state: PyTree, projected: ProjectedStep, train: bool = False
    ) -> tuple[PyTree, Reading]:
        """Computes one step as a sequence of length 1, for a decoder that defines `unroll`."""
        state, outputs = self.unroll(constants, state, projected[:, None], train)
        return state, jax.tree.map(lambda x: x[:, 0], outputs)


def copy_with_dtype[Module: nn.Module](module: Module, dtype: Dtype) -> Module:
    """Returns a copy of `module` for mixed precision, with the same parameters.

    It sets each `dtype` field that is None, also in the modules that the constructor was given.
    """
    copies: dict[int, nn.Module] = {}  # A module that is shared, such as an embedding, stays so.

    def copy_module(node: Any) -> Any:
        if not isinstance(node, nn.Module):
            return node
        if id(node) not in copies:
            updates: dict[str, Any] = {}
            for field in dataclasses.fields(node):
                value = getattr(node, field.name)
                if field.name == "dtype" and value is None:
                    updates["dtype"] = dtype
                elif field.name != "parent" and list_modules(value):
                    updates[field.name] = jax.tree.map(copy_module, value)
            copies[id(node)] = node.clone(**updates)
        return copies[id(node)]

    copied_module: Module = copy_module(module)
    return copied_module


def list_modules(tree: PyTree) -> list[nn.Module]:
    """Returns the Flax modules among the leaves of `tree`."""
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, nn.Module)]


def cast_floats[Tree](tree: Tree, dtype: Dtype) -> Tree:
    """Returns `tree` with its floating-point leaves cast to `dtype`."""

    def cast_leaf(leaf: ArrayLike) -> ArrayLike:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return _cast(leaf, dtype) if is_float else leaf

    cast_tree: Tree = jax.tree.map(cast_leaf, tree)
    return cast_tree


def cast_like[Tree](tree: Tree, reference: Tree) -> Tree:
    """Returns `tree` with the dtypes of `reference`, as the carry of a scan requires."""
    dtypes = jax.tree.map(jnp.result_type, reference)
    cast_tree: Tree = jax.tree.map(_cast, tree, dtypes)
    return cast_tree


def _cast(array: ArrayLike, dtype: Dtype) -> ArrayLike:
    """Casts `array`. If it has `dtype` already, a NumPy array or a scalar stays on the host."""
    return array if jnp.result_type(array) == dtype else jnp.asarray(array, dtype)


def promote_to_float32(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns `x` in float32, or unchanged if it is float64."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def select_tree[Tree](condition: Bool[Array, "*leading"], on_true: Tree, on_false: Tree) -> Tree:
    """Applies `jnp.where` to two pytrees whose leaves begin with the axes of `condition`."""

    def select_leaf(true_leaf: Array, false_leaf: Array) -> Array:
        trailing_axes = range(condition.ndim, true_leaf.ndim)
        return jnp.where(jnp.expand_dims(condition, trailing_axes), true_leaf, false_leaf)

    selected: Tree = jax.tree.map(select_leaf, on_true, on_false)
    return selected


def zero_padding(
    vectors: Float[Array, "batch time features"], mask: Bool[Array, "batch time"]
) -> Float[Array, "batch time features"]:
    """Returns `vectors` with zeros where `mask` is false."""
    return jnp.where(mask[..., None], vectors, 0)


def mean_pool(
    vectors: Float[Array, "batch time features"], mask: Bool[Array, "batch time"]
) -> Float[Array, "batch features"]:
    """Returns the mean vector of the unpadded positions, or zeros for an empty sequence."""
    lengths = jnp.maximum(mask.sum(axis=1, keepdims=True), 1).astype(vectors.dtype)
    return zero_padding(vectors, mask).sum(axis=1) / lengths
