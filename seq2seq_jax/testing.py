"""Checks the invariants of a model of tokens, such as one with a custom component.

Each check runs on random parameters and a small batch, and raises an `AssertionError` that
describes any violation. The library's own components pass the same checks.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from seq2seq_jax import config
from seq2seq_jax.array_types import Params, PyTree, Variables
from seq2seq_jax.data.batching import Batch
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.decoding.beam import beam_search
from seq2seq_jax.decoding.greedy import greedy_search
from seq2seq_jax.errors import UserError
from seq2seq_jax.experiment import ExperimentLike, find_experiment
from seq2seq_jax.marks import END, PAD, START
from seq2seq_jax.models.convolutions import ImageFrontend, VideoFrontend
from seq2seq_jax.models.factory import build_model
from seq2seq_jax.models.frontends import FrameFrontend
from seq2seq_jax.models.heads import RealHead
from seq2seq_jax.models.losses import LOSSES_COLLECTION, cross_entropy, sown_losses
from seq2seq_jax.models.scan import drop_sown_collections, get_state_collections
from seq2seq_jax.models.seq2seq import Forcing, ForwardOutput, Seq2Seq
from seq2seq_jax.ops.deferred_gradient import use_standard_autodiff
from seq2seq_jax.ops.xla_options import jit_inference
from seq2seq_jax.runs.fingerprint import create_random_variables
from seq2seq_jax.training.losses import create_train_step, trace_training_model

VOCABULARY_SIZE = 9  # The checks use the ids 0 to 8.
TOLERANCE = 1e-4
LABEL_SMOOTHING = 0.1
DEFAULT_DROPOUT = 0.3  # For an experiment without dropout, so that the dropout checks apply.
NON_TOKEN_FRONTENDS = (FrameFrontend, ImageFrontend, VideoFrontend)


def _pad_sequences(sequences: Sequence[list[int]]) -> Int[np.ndarray, "batch time"]:
    max_length = max(len(ids) for ids in sequences)
    return np.array([ids + [PAD] * (max_length - len(ids)) for ids in sequences], np.int32)


# The sources have lengths 0, 1, 3 and 41.
SOURCE_IDS = _pad_sequences([[], [END], [4, 5, END], [4, 5, 6, 7, 8] * 8 + [END]])
SOURCE_MASK = SOURCE_IDS != PAD
TARGET = _pad_sequences([[END], [6, END], [5, 4, END], [8, 7, 6, 5, END]])
TARGET_MASK = TARGET != PAD
BATCH_SIZE, TARGET_LENGTH = TARGET.shape
# An example whose source and target are both padded, and the length of each.
PADDED_EXAMPLE = 2
PADDED_EXAMPLE_LENGTH = 3


def check_model(model: Seq2Seq) -> None:
    """Checks that a model of tokens satisfies the invariants of the library's own components.

    - An example's prediction does not depend on its batch, its order or its padding.
    - The prediction depends on the source.
    - Padding gets no attention and no gradient, an empty source gives no NaN, and no output depends
      on a later input.
    - Step-by-step decoding equals teacher forcing, and scheduled sampling uses the right inputs.
    - A beam of 1 equals greedy search, and a beam's scores and attention are those of its outputs.
    - Every parameter has a finite, nonzero gradient.
    - Dropout differs between examples, and is off in evaluation.
    - The trainer's loss and gradients equal those of standard autodiff.
    - A decoder's `step` has the dropout of its `unroll`.

    Args:
        model: A model whose source and target vocabularies each have at least 9 ids.

    Raises:
        AssertionError: If any invariant is violated. The message lists all that are.
        UserError: If the source or the target is not tokens, or a vocabulary is too small.
    """
    _validate_token_model(model)
    case = ModelUnderTest(model)
    violations = []
    # By default, accelerators round float32 matmuls by more than `TOLERANCE`.
    with jax.default_matmul_precision("highest"):
        for check in INVARIANT_CHECKS:
            try:
                check(case)
            except AssertionError as error:
                violations.append(f"{check.__name__}: {error}")
    if violations:
        raise AssertionError("\n  ".join(["the model violates these invariants:", *violations]))


def check_experiment(
    experiment: ExperimentLike, settings: Mapping[str, object] | None = None
) -> None:
    """Runs `check_model` on the model that an experiment would train. It reads no data.

    Args:
        experiment: A name, a file or an `Experiment`, as for `train`.
        settings: Overrides of the experiment's settings, by path.

    Raises:
        AssertionError: If any invariant is violated. The message lists all that are.
    """
    _, resolved_experiment = find_experiment(experiment)
    resolved_settings = config.override_settings(resolved_experiment.settings, settings or {})
    model_settings = dataclasses.replace(
        resolved_settings.model, dropout=resolved_settings.model.dropout or DEFAULT_DROPOUT
    )
    custom_factories = resolved_experiment.bind_custom_settings(resolved_settings.own).parts
    check_model(build_model(model_settings, VOCABULARY_SIZE, VOCABULARY_SIZE, custom_factories))


class ModelUnderTest:
    """A model with random variables, and the compiled functions that the checks share.

    Attributes:
        model: The model.
        source: `SOURCE_IDS` and their copy ids, which every token front end accepts.
        variables: Variables without zeros or symmetries, which could hide a bug.
        forward: `model.__call__` with those variables.
        compute_losses: `model.loss` with those variables.
        repeated_batch: A batch of identical examples.
        train_step: The trainer's step for the model.
        compute_reference_gradients: Maps parameters and a key to
            `((loss, example_losses), gradients)` on `repeated_batch`, by standard autodiff.
    """

    def __init__(self, model: Seq2Seq) -> None:
        self.model = model
        # For a copying head, id 5 is outside the target's vocabulary. It first occurs at index 1.
        copy_ids = np.where(SOURCE_IDS == 5, model.head.outputs + 1, SOURCE_IDS)
        self.source = np.stack([SOURCE_IDS, copy_ids], axis=-1)

        def init_variables() -> PyTree:
            inputs = (self.source, SOURCE_MASK, TARGET, TARGET_MASK)
            return model.init(jax.random.key(0), *inputs, train=True, method="loss")

        shapes = drop_sown_collections(jax.eval_shape(init_variables))
        self.variables: Variables = create_random_variables(shapes)
        self.forward: Callable[..., ForwardOutput] = functools.partial(
            jit_inference(model.apply), self.variables
        )
        self.compute_losses: Callable[..., PyTree] = jit_inference(
            functools.partial(model.apply, self.variables, method="loss")
        )

        rows = np.full(BATCH_SIZE, PADDED_EXAMPLE)
        self.repeated_batch = Batch(
            source=Padded(self.source[rows], SOURCE_MASK[rows]),
            target=Padded(TARGET[rows], TARGET_MASK[rows]),
        )
        train_settings = config.TrainSettings(horizon=1, warmup=0, label_smoothing=LABEL_SMOOTHING)
        settings = config.Settings(train=train_settings)
        training_model = trace_training_model(model, settings, self.variables, self.repeated_batch)
        self.train_step = create_train_step(training_model, settings)
        self._rng_streams = training_model.rng_streams
        self.compute_reference_gradients: Callable[..., PyTree] = jit_inference(
            jax.value_and_grad(self._compute_reference_loss, has_aux=True)
        )

    def _compute_reference_loss(
        self, params: Params, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Float[Array, "batch"]]:
        """Returns the training loss, with dropout, and the loss of each example."""
        batch = self.repeated_batch
        rngs = {
            name: jax.random.fold_in(key, index) for index, name in enumerate(self._rng_streams)
        }
        with use_standard_autodiff():
            outputs: PyTree = self.model.apply(
                self.variables | {"params": params},
                *batch.source,
                *batch.target,
                train=True,
                smoothing=LABEL_SMOOTHING,
                method="loss",
                rngs=rngs | {"dropout": key},
                mutable=[LOSSES_COLLECTION, *get_state_collections(self.variables)],
            )
        (example_losses, _), collections = outputs
        auxiliary_loss = sum(sown_losses(collections, batch.target.mask).values())
        return example_losses.sum() / batch.target.mask.sum() + auxiliary_loss, example_losses


def check_batch_invariance(case: ModelUnderTest) -> None:
    """Checks that an example's prediction and loss are independent of its batch and padding."""
    head = case.model.head
    row = PADDED_EXAMPLE
    length = PADDED_EXAMPLE_LENGTH
    batch = (case.source, SOURCE_MASK, TARGET, TARGET_MASK)
    unpadded_batch = tuple(array[row : row + 1, :length] for array in batch)
    reversed_batch = tuple(array[::-1] for array in batch)

    def predict(source: np.ndarray, mask: np.ndarray, target: np.ndarray, _: np.ndarray) -> Array:
        prediction: Array = case.forward(source, mask, target).prediction
        return prediction

    batched = predict(*batch)
    unpadded = predict(*unpadded_batch)[0]
    output_size = unpadded.shape[-1]  # A copying head has one more output per source position.
    _assert_close(
        batched[row, :length, :output_size], unpadded, "predictions in a padded batch and alone"
    )
    _assert_close(predict(*reversed_batch)[::-1], batched, "predictions in two batch orders")
    _assert(np.isneginf(batched[row, :, output_size:]).all(), "padding can be copied")
    if head.is_normalized:  # Example 0 has an empty source, so it has no attention to copy by.
        _assert_close(np.exp(batched[1:]).sum(axis=-1), 1, "the sums of probabilities and 1")

    if head.has_per_step_loss:
        unpadded_target = jnp.asarray(TARGET[row, :length])
        batched_loss = head.loss(batched[row, :length], unpadded_target, LABEL_SMOOTHING)
        unpadded_loss = head.loss(unpadded, unpadded_target, LABEL_SMOOTHING)
    else:
        batched_losses, _ = case.compute_losses(*batch)
        (unpadded_loss,), _ = case.compute_losses(*unpadded_batch)
        batched_loss = batched_losses[row]
    _assert_close(batched_loss, unpadded_loss, "losses in a padded batch and alone")


def check_source_dependence(case: ModelUnderTest) -> None:
    """Checks that the source affects the output if, and only if, there is an encoder."""

    def compute_output(source: np.ndarray) -> PyTree:
        if case.model.head.autoregressive:
            return case.forward(source, SOURCE_MASK, TARGET).prediction[PADDED_EXAMPLE]
        losses, _ = case.compute_losses(source, SOURCE_MASK, TARGET, TARGET_MASK)
        return losses[PADDED_EXAMPLE]

    other_source = np.where(case.source == 4, 8, case.source)
    is_unchanged = np.allclose(
        compute_output(case.source), compute_output(other_source), atol=TOLERANCE
    )
    if case.model.encoder is None:
        _assert(is_unchanged, "the output depends on the source, but there is no encoder")
    else:
        _assert(not is_unchanged, "the output does not depend on the source")


def check_masking(case: ModelUnderTest) -> None:
    """Checks that padding and later inputs get no attention and no gradient."""
    decoder = case.model.decoder

    def compute_step_loss(source_vectors: Array, inputs: Array, step: int) -> PyTree:
        def run_model(model: Seq2Seq) -> PyTree:
            if model.encoder is None:
                memory = model.encode(jnp.asarray(case.source), jnp.asarray(SOURCE_MASK))
            else:
                memory = model.encoder(source_vectors, SOURCE_MASK)
            reading = model.decoder(memory, inputs)
            if model.head.stateful:  # It cannot read all steps at once, so this is a proxy loss.
                return jnp.sin(reading.features).sum(axis=-1), reading.attention
            head_constants, _ = model.head.start(memory, jnp.asarray(case.source))
            prediction = model.head.read(reading, head_constants)
            return cross_entropy(prediction, jnp.asarray(TARGET)), reading.attention

        losses, attention = case.model.apply(case.variables, method=run_model)
        return losses[:, step].sum(), attention

    def embed_batch(model: Seq2Seq) -> PyTree:
        inputs = _embed_decoder_inputs(model, case.source)
        if model.frontend is None:
            return inputs, inputs
        source_vectors, _ = model.frontend(case.source, SOURCE_MASK)
        return source_vectors, inputs

    shapes = jax.eval_shape(lambda: case.model.apply(case.variables, method=embed_batch))
    compute_grads = jit_inference(jax.grad(compute_step_loss, argnums=(0, 1), has_aux=True))
    rng = np.random.RandomState(0)
    for step in range(TARGET_LENGTH):
        source_vectors, inputs = (rng.standard_normal(array.shape) for array in shapes)
        grads, attention = jax.device_get(compute_grads(source_vectors, inputs, step))
        source_grads, input_grads = grads
        _assert(
            np.isfinite(source_grads).all() and np.isfinite(input_grads).all(),
            "a gradient is not finite, with sources of length 0, 1, 3 and 41",
        )
        if case.model.encoder is not None and decoder.reads_memory:
            _assert(not source_grads[~SOURCE_MASK].any(), "the source's padding has a gradient")
            _assert(source_grads[SOURCE_MASK].any(), "the source has no gradient")
        _assert(not input_grads[:, step + 1 :].any(), f"output {step} depends on a later input")
        is_input_used = input_grads[:, : step + 1].any(axis=-1)
        _assert(
            (is_input_used == decoder.feedback).all(),
            f"the decoder declares feedback={decoder.feedback}, but its gradients disagree",
        )

    _assert(
        (attention is not None) == decoder.attends,
        f"the decoder declares attends={decoder.attends}, but its output disagrees",
    )
    if decoder.attends:
        padding_attention = np.where(SOURCE_MASK[:, None], 0, attention)
        _assert(not padding_attention.any(), "padding gets attention")
        _assert_close(attention[1:].sum(axis=-1), 1, "the sums of attention weights and 1")


def check_scheduled_sampling(case: ModelUnderTest) -> None:
    """Checks that a forcing ratio of 1 is teacher forcing, and that 0 feeds back the outputs."""

    def shift_right(outputs: np.ndarray) -> np.ndarray:
        return np.pad(outputs[:, :-1], ((0, 0), (1, 0)), constant_values=START)

    forward = functools.partial(case.forward, case.source, SOURCE_MASK)
    teacher_forced = forward(TARGET, None)
    ratio_1 = forward(TARGET, Forcing(jnp.ones(TARGET.shape, bool)))
    ratio_0 = forward(TARGET, Forcing(jnp.zeros(TARGET.shape, bool)))
    _assert_close(
        teacher_forced.decoder_inputs, shift_right(TARGET), "the inputs and the shifted targets"
    )
    _assert_close(ratio_1, teacher_forced, "step-by-step decoding and teacher forcing")

    # A parallel decoder takes the model's outputs from a first pass with teacher forcing.
    has_two_passes = case.model.decoder.parallel and not case.model.head.stateful
    outputs = (teacher_forced if has_two_passes else ratio_0).prediction.argmax(axis=-1)
    _assert_close(
        ratio_0.decoder_inputs, shift_right(outputs), "the inputs at ratio 0 and the outputs"
    )
    _assert_close(
        ratio_0.prediction,
        forward(outputs).prediction,
        "predictions at ratio 0 and with teacher forcing on the same outputs",
    )


def check_search_consistency(case: ModelUnderTest) -> None:
    """Checks that greedy search, beam search and teacher forcing agree."""
    n_best = 3

    def run_searches(variables: Variables) -> PyTree:
        apply = functools.partial(case.model.apply, variables)
        constants, state = apply(case.source, SOURCE_MASK, TARGET_LENGTH, method="start")
        _assert(
            all(array.shape[:1] == (BATCH_SIZE,) for array in jax.tree.leaves(state)),
            "an array of the state is not batch-first",
        )

        def step(state: PyTree, previous: Array) -> PyTree:
            return apply(constants, state, previous, method="step")

        start_tokens = jnp.full(BATCH_SIZE, START)
        return (
            greedy_search(step, state, start_tokens, TARGET_LENGTH),
            beam_search(step, state, start_tokens, TARGET_LENGTH, beam=1),
            beam_search(step, state, start_tokens, TARGET_LENGTH, beam=4, n_best=n_best),
        )

    greedy, beam_1, beam_4 = jax.device_get(jit_inference(run_searches)(case.variables))
    _assert_close(beam_1, greedy, "a beam of 1 and greedy search")
    for rank in range(n_best if case.model.head.autoregressive else 1):
        tokens = beam_4.tokens[:, rank]
        mask = np.arange(TARGET_LENGTH) < beam_4.lengths[:, rank, None]
        output = case.forward(case.source, SOURCE_MASK, tokens)
        log_probs = -(cross_entropy(output.prediction, tokens) * mask).sum(axis=1)
        _assert_close(
            beam_4.log_probs[:, rank], log_probs, "a beam's scores and those of its outputs"
        )
        if output.attention is not None:
            _assert_close(
                beam_4.attention[:, rank],
                output.attention * mask[..., None],
                "a beam's attention and that of its outputs",
            )


def check_parameter_gradients(case: ModelUnderTest) -> None:
    """Checks that every parameter has a finite, nonzero gradient."""
    _, grads = case.compute_reference_gradients(case.variables["params"], jax.random.key(1))
    for path, grad in jax.tree.leaves_with_path(jax.device_get(grads)):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        _assert(np.isfinite(grad).all(), f"{name} has a gradient that is not finite")
        # A decoder that reads only the context vector does not use the memory's normalization.
        may_be_unused = name.startswith("encoder/norm") and not case.model.decoder.attends
        _assert(grad.any() or may_be_unused, f"{name} has a gradient of zero")


def check_dropout(case: ModelUnderTest) -> None:
    """Checks that dropout differs between keys and between examples, and is off in evaluation."""
    params = case.variables["params"]
    (_, losses), _ = case.compute_reference_gradients(params, jax.random.key(1))
    (_, other_losses), _ = case.compute_reference_gradients(params, jax.random.key(2))
    if np.allclose(losses, other_losses):
        _assert(not getattr(case.model.head, "dropout", 0), "dropout is the same for two keys")
    else:
        _assert(not np.allclose(losses[0], losses[1]), "dropout is the same for two examples")
    batch = case.repeated_batch
    prediction = case.forward(*batch.source, batch.target.values).prediction
    _assert_close(prediction[0], prediction[1], "predictions for equal examples in evaluation")


def check_trainer_gradients(case: ModelUnderTest) -> None:
    """Checks that the trainer's loss and gradients equal those of standard autodiff."""

    def compute_trainer_gradients(variables: Variables, key: PRNGKeyArray) -> PyTree:
        state = case.train_step.init_state(variables)
        output, grads = case.train_step.compute_gradients(state, case.repeated_batch, key)
        return output.loss, grads

    key = jax.random.key(1)
    loss, grads = jit_inference(compute_trainer_gradients)(case.variables, key)
    model_key, _ = jax.random.split(key)  # As in the trainer's loss.
    (expected_loss, _), expected_grads = case.compute_reference_gradients(
        case.variables["params"], model_key
    )
    _assert_close(loss, expected_loss, "the trainer's loss and plain Flax's")
    _assert_close(grads, expected_grads, "the trainer's gradients and plain Flax's")


def check_step_dropout(case: ModelUnderTest) -> None:
    """Checks that the decoder's `step` applies dropout if its `unroll` does."""

    def requires_rng(method_name: str, steps: int | slice) -> bool:
        def decode(model: Seq2Seq) -> PyTree:
            memory = model.encode(jnp.asarray(case.source), jnp.asarray(SOURCE_MASK))
            constants, state = model.decoder.start(memory, TARGET_LENGTH)
            projected = model.decoder.project(_embed_decoder_inputs(model, case.source))
            return getattr(model.decoder, method_name)(constants, state, projected[:, steps], True)

        try:
            jax.eval_shape(functools.partial(case.model.apply, method=decode), case.variables)
        except flax.errors.InvalidRngError:  # `apply` was given no keys.
            return True
        return False

    _assert(
        requires_rng("step", steps=0) or not requires_rng("unroll", steps=slice(None)),
        "the decoder's `unroll` has dropout that its `step` lacks",
    )


INVARIANT_CHECKS: tuple[Callable[[ModelUnderTest], None], ...] = (
    check_batch_invariance,
    check_source_dependence,
    check_masking,
    check_scheduled_sampling,
    check_search_consistency,
    check_parameter_gradients,
    check_dropout,
    check_trainer_gradients,
    check_step_dropout,
)


def _validate_token_model(model: Seq2Seq) -> None:
    if isinstance(model.head, RealHead) or isinstance(model.frontend, NON_TOKEN_FRONTENDS):
        raise UserError("check_model requires a model with tokens on both sides")
    source_embedding = getattr(model.frontend, "embedding", None)
    source_size = getattr(source_embedding, "num_embeddings", VOCABULARY_SIZE)
    vocabulary_size = min(source_size, model.head.outputs)
    if vocabulary_size < VOCABULARY_SIZE:
        raise UserError(
            f"check_model requires at least {VOCABULARY_SIZE} tokens on both sides, but a "
            f"vocabulary has {vocabulary_size}"
        )


def _embed_decoder_inputs(model: Seq2Seq, source: PyTree) -> Float[Array, "batch time input"]:
    """Returns decoder inputs for all steps. `model` must be bound."""
    if not model.decoder.feedback:
        return jnp.ones((BATCH_SIZE, TARGET_LENGTH, 0))
    constants, state = model.head.start(model.encode(source, SOURCE_MASK), source)
    embeddings = [model.head.feed(constants, state, tokens)[1] for tokens in TARGET.T]
    return jnp.stack(embeddings, axis=1)


def _assert(condition: ArrayLike, message: str) -> None:
    """Unlike an `assert` statement, this also runs under `python -O`."""
    if not condition:
        raise AssertionError(message)


def _assert_close(actual: PyTree, expected: PyTree, subject: str) -> None:
    leaf_pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for actual_leaf, expected_leaf in leaf_pairs:
        is_close = np.isclose(actual_leaf, expected_leaf, rtol=TOLERANCE, atol=TOLERANCE)
        if not is_close.all():
            errors = np.abs(np.asarray(actual_leaf, float) - np.asarray(expected_leaf, float))
            raise AssertionError(f"{subject} differ by {errors[~is_close].max():.3g}")
