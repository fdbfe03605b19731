"""Serializes a run's encoder, search and weights as one function, for JAX or for ONNX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from seq2seq_jax.array_types import Variables
from seq2seq_jax.data.sequences import Padded
from seq2seq_jax.export.predict import WEIGHTS_SUFFIX
from seq2seq_jax.marks import PAD
from seq2seq_jax.ops.xla_options import disable_incomplete_flags
from seq2seq_jax.tasks.text.decode_request import DecodeRequest
from seq2seq_jax.tasks.text.model_search import QueryBatch
from seq2seq_jax.tasks.text.run import Run

PLATFORMS = ("cpu", "cuda", "tpu")
MAX_INLINE_BYTES = 2**31 - 2**26  # The size limit of flatbuffers, minus space for the program.


def serialize_for_jax(
    run: Run, request: DecodeRequest, stem: str, has_n_best_axis: bool
) -> dict[str, bytes]:
    """Returns the content of STEM.jax and, for a large model, of STEM.weights, by file name.

    Args:
        run: The model.
        request: The search.
        stem: The files' name without its suffix.
        has_n_best_axis: Whether the function takes a prefix and returns n-best lists.
    """
    # Arrays on a device would tie the export to that device.
    weights, structure = jax.tree.flatten(jax.device_get(run.variables))
    search = _search_n_best if has_n_best_axis else _search_best
    argument_shapes = list(_get_input_shapes(run, has_n_best_axis).values())
    files = {}
    if sum(array.nbytes for array in weights) > MAX_INLINE_BYTES:
        argument_shapes += [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in weights]
        buffers = [np.ascontiguousarray(array).data for array in weights]
        files[stem + WEIGHTS_SUFFIX] = b"".join(buffers)

    def call_search(
        source: Array, limits: Array, prefix: Array, *external_weights: Array
    ) -> dict[str, Array]:
        variables = jax.tree.unflatten(structure, external_weights or weights)
        return search(run, request, variables, source, limits, prefix)

    jitted_search = jax.jit(disable_incomplete_flags(call_search))
    exported = jax.export.export(jitted_search, platforms=PLATFORMS)(*argument_shapes)
    return files | {f"{stem}.jax": bytes(exported.serialize())}


def serialize_for_onnx(
    run: Run, request: DecodeRequest, stem: str, quantize: bool
) -> dict[str, bytes]:
    """Returns the content of STEM.onnx and, for a large model, of STEM.weights, by file name.

    Args:
        run: The model.
        request: The search.
        stem: The files' name without its suffix.
        quantize: Whether large matrices are stored in 8 bits.
    """
    from seq2seq_jax.export.onnx import graph, int8, rules  # They need the optional `onnx`.

    search = functools.partial(_search_n_best, run, request, jax.device_get(run.variables))
    builder = graph.GraphBuilder(int8.RULES if quantize else rules.RULES)
    input_shapes = _get_input_shapes(run, has_n_best_axis=True)
    model = builder.build_model(search, input_shapes, external_data_name=stem + WEIGHTS_SUFFIX)
    files = {f"{stem}.onnx": bytes(model.SerializeToString())}
    if builder.external_data:
        files[stem + WEIGHTS_SUFFIX] = builder.external_data
    return files


def _get_input_shapes(run: Run, has_n_best_axis: bool) -> dict[str, jax.ShapeDtypeStruct]:
    batch, length, steps = jax.export.symbolic_shape("batch, length, steps")
    shapes = {
        "source": (batch, length, 2) if run.tokenizers.use_copy else (batch, length),
        "limits": (batch,),
    }
    if has_n_best_axis:
        shapes["prefix"] = (batch, steps)
    else:
        shapes["room"] = (steps,)
    return {name: jax.ShapeDtypeStruct(shape, "int32") for name, shape in shapes.items()}


def _search_n_best(
    run: Run,
    request: DecodeRequest,
    variables: Variables,
    source: Int[Array, "batch source ..."],
    limits: Int[Array, "batch"],
    prefix: Int[Array, "batch steps"],
) -> dict[str, Array]:
    """Returns arrays whose first axes are the batch and the n best.

    Each output starts with its row of `prefix`, up to the padding. A complete one is only scored.
    """
    source_ids = source[..., 0] if run.tokenizers.use_copy else source
    # Only sampling reads `key_indices`, so any array of that shape will do.
    batch = QueryBatch(Padded(source, source_ids != PAD), prefix, limits, key_indices=limits)
    result = run.text_decoder.batch_decoder.decode_batch(
        jax.tree.map(jnp.asarray, variables),
        batch,
        request.get_dynamic_params(),
        request,
    )
    hypotheses = result.hypotheses
    outputs = {
        "tokens": hypotheses.tokens,
        "log_prob": hypotheses.log_probs,
        "ended": hypotheses.ended,
    }
    if hypotheses.attention is not None:
        outputs["attention"] = hypotheses.attention
    for name, flags in (("proven", result.proven), ("unknown_banned", result.unknown_banned)):
        if flags is not None:
            outputs[name] = jnp.broadcast_to(flags[:, None], hypotheses.ended.shape)
    return outputs


def _search_best(
    run: Run,
    request: DecodeRequest,
    variables: Variables,
    source: Int[Array, "batch source ..."],
    limits: Int[Array, "batch"],
    room: Int[Array, "steps"],
) -> dict[str, Array]:
    """Returns only the best outputs. Their length must be a static shape, which `room` supplies."""
    prefix = jnp.full((source.shape[0], room.shape[0]), PAD)
    outputs = _search_n_best(run, request, variables, source, limits, prefix)
    return {name: array[:, 0] for name, array in outputs.items()}
