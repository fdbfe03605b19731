"""Computes the kernel gradients of a scan with one matmul after it, instead of one at each step.

If step `t` computes `y_t = x_t W`, the gradient of `W` is `sum_t x_t^T dy_t`. Standard autodiff
accumulates that inside the backward scan, with a small matmul and, on several devices, an
all-reduce at every step. Here the scan only stacks each `x_t` and `dy_t`. To obtain `dy_t`, each
`y_t` has a *perturbation*: zeros that are treated as added to it.

This is a custom JVP of the whole scan, so it holds under all of JAX's transforms. A matmul that
does not fit the scheme falls back to standard autodiff. Without it, the `g2p` experiment takes
about 40% longer.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from flax.typing import Dtype
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Float

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.ops.matmul import (
    Inputs,
    Kernel,
    Outputs,
    TransposedKernel,
    is_nonzero_tangent,
    matmul,
    standard_matmul,
    tangent_matmul,
)
from seq2seq_jax.ops.sharding_types import get_varying_axes, vary_like

type ParamPath = tuple[str, ...]
type ByPath[Value] = dict[ParamPath, Value]


class HoistedKernel(NamedTuple):
    """A kernel and its transpose, cast to the compute dtype once, outside the scan."""

    kernel: Kernel
    transposed_kernel: TransposedKernel


@dataclasses.dataclass(frozen=True)
class _ScanStep:
    """The step of a scan that is being traced.

    Attributes:
        trace_state: JAX's trace state at the start of the step. A transform such as `vmap` inside
            the step changes it.
        params: The parameters as the step received them.
        kernels: The hoisted form of each kernel.
        broadcast_params: A copy of each vector parameter per example.
        perturbations: This step's perturbation for each kernel.
        matmul_inputs: Collects the inputs of the deferred matmuls.
    """

    trace_state: object
    params: ByPath[Array]
    kernels: ByPath[HoistedKernel]
    broadcast_params: ByPath[Array]
    perturbations: ByPath[Array]
    matmul_inputs: ByPath[Inputs]

    def can_defer(self, path: ParamPath, x: Inputs, kernel: Kernel) -> bool:
        return (
            path in self.kernels
            and self.params.get(path) is kernel  # `nn.WeightNorm`, for example, replaces it.
            and self.kernels[path].kernel.dtype == x.dtype
            and self.trace_state == get_opaque_trace_state()
            # A perturbation serves one matmul per step, with one row per example.
            and path not in self.matmul_inputs
            and x.shape[:-1] == self.perturbations[path].shape[:-1]
        )


_current_step = contextvars.ContextVar[_ScanStep | None]("current_step", default=None)
_is_disabled = contextvars.ContextVar("is_disabled", default=False)


@contextlib.contextmanager
def use_standard_autodiff() -> Iterator[None]:
    """Disables the custom derivatives of `apply_kernel`, so that a test can compare with them."""
    with _is_disabled.set(True):
        yield


def apply_kernel(inputs: Inputs, kernel: Kernel, path: ParamPath, dtype: Dtype | None) -> Outputs:
    """Returns `inputs @ kernel`, and defers the kernel's gradient if this is a step of a scan.

    Args:
        inputs: The inputs of a dense layer.
        kernel: The layer's kernel.
        path: The kernel's parameter path.
        dtype: The dtype of the result, or None to infer it.
    """
    x = jnp.asarray(inputs, dtype or jnp.result_type(inputs, kernel))
    x = vary_like(x, kernel)
    # The custom derivatives require `x`, `kernel` and the result to have one sharding type.
    has_explicit_axes = jax.typeof(x).sharding.mesh.explicit_axes
    if _is_disabled.get() or has_explicit_axes or get_varying_axes(x) != get_varying_axes(kernel):
        return standard_matmul(x, kernel)

    step = _current_step.get()
    if step is None or not step.can_defer(path, x, kernel):
        return matmul(x, kernel)
    step.matmul_inputs[path] = x
    hoisted = step.kernels[path]
    return matmul(x, hoisted.kernel, hoisted.transposed_kernel, step.perturbations[path])


def broadcast_param(module: nn.Module, name: str, x: Outputs) -> Float[Array, "*#leading output"]:
    """Returns the vector parameter `name` of `module`, with the rank and the dtype of `x`.

    Inside a scan, each example has its own copy. Devices then all-reduce the gradient once, after
    the scan, instead of at every step.
    """
    param: Array = module.get_variable("params", name)
    path = (*module.path, name)
    step = _current_step.get()
    if step is not None and step.params.get(path) is param:
        copies = step.broadcast_params.get(path)
        if copies is not None and copies.shape == x.shape:
            return jnp.asarray(copies, x.dtype)
    return jnp.asarray(jnp.expand_dims(nn.unbox(param), range(x.ndim - 1)), x.dtype)


class DeferredKernelGradients:
    """Defers the gradients of a module's kernels in one scan. `models/scan.py` shows its use."""

    def __init__(self, module: nn.Module, step_count: int, batch_size: int) -> None:
        params = _get_array_params(module)
        self._dtype: Dtype | None = getattr(module, "dtype", None)
        self._leading_shape = (step_count, batch_size)
        self._kernels = {
            path: param
            for path, param in params.items()
            if path[-1] == "kernel" and param.ndim == 2
        }
        self._broadcast_params = {
            path: jnp.broadcast_to(param, (batch_size, len(param)))
            for path, param in params.items()
            if param.ndim == 1
        }

    @contextlib.contextmanager
    def trace_step(
        self, module: nn.Module, kernels: ByPath[HoistedKernel], perturbations: ByPath[Array]
    ) -> Iterator[ByPath[Inputs]]:
        """Wraps the scan's body, which must return the matmul inputs that this yields.

        Args:
            module: The module as the scan passes it to its body.
            kernels: The kernels that `run` passed to the scan.
            perturbations: This step's slice of the perturbations that `run` passed to the scan.
        """
        step = _ScanStep(
            trace_state=get_opaque_trace_state(),
            params=_get_array_params(module),
            kernels=kernels,
            broadcast_params=self._broadcast_params,
            perturbations=perturbations,
            matmul_inputs={},
        )
        with _current_step.set(step):
            yield step.matmul_inputs

    def run(
        self,
        scan_fn: Callable[[ByPath[HoistedKernel], ByPath[Array]], tuple[PyTree, ByPath[Inputs]]],
    ) -> PyTree:
        """Returns the outputs of a scan, with the custom derivative.

        A tangent `dW` of a kernel changes each `y_t` by `x_t dW`. The JVP therefore computes those
        for all steps in one matmul, and passes them as the tangents of the perturbations. JAX
        transposes that into one matmul after the backward scan.

        Args:
            scan_fn: A pure function of the kernels and the perturbations, `[time, batch, output]`.
                It returns the scan's outputs and its stacked matmul inputs.
        """

        def hoist_and_scan(kernels: ByPath[Kernel], perturbations: ByPath[Array]) -> PyTree:
            hoisted_kernels = {}
            for path, kernel in kernels.items():
                kernel = kernel.astype(self._dtype or kernel.dtype)
                hoisted_kernels[path] = HoistedKernel(kernel, kernel.T)
            return scan_fn(hoisted_kernels, perturbations)

        # A custom JVP must receive every value that the scan closes over. Tracing finds them.
        jaxpr, output_shapes = jax.make_jaxpr(hoist_and_scan, return_shape=True)(
            self._kernels, self._create_perturbations()
        )
        _, matmul_input_shapes = output_shapes

        def evaluate_scan(
            constants: Sequence[Array], kernels: ByPath[Kernel], perturbations: ByPath[Array]
        ) -> tuple[PyTree, ByPath[Inputs]]:
            arguments = jax.tree.leaves((kernels, perturbations))
            leaves = jax.core.eval_jaxpr(jaxpr, constants, *arguments)
            outputs, matmul_inputs = jax.tree.unflatten(jax.tree.structure(output_shapes), leaves)
            return outputs, matmul_inputs

        @jax.custom_jvp
        def run_scan(constants: Sequence[Array], kernels: ByPath[Kernel]) -> PyTree:
            outputs, _ = evaluate_scan(constants, kernels, self._create_perturbations())
            return outputs

        @functools.partial(run_scan.defjvp, symbolic_zeros=True)
        def differentiate_scan(primals: Sequence[Any], tangents: Sequence[Any]) -> PyTree:
            constants, kernels = primals
            constant_tangents, kernel_tangents = tangents
            perturbations = self._create_perturbations()
            # Only the inputs that have tangents are linearized. A frozen kernel has none.
            active_indices = [
                index
                for index, tangent in enumerate(constant_tangents)
                if is_nonzero_tangent(tangent)
            ]
            active_paths = [
                path for path in matmul_input_shapes if is_nonzero_tangent(kernel_tangents[path])
            ]

            def evaluate_active(
                active_constants: dict[int, Array], active_perturbations: ByPath[Array]
            ) -> tuple[PyTree, ByPath[Inputs]]:
                all_constants = [
                    active_constants.get(index, constant)
                    for index, constant in enumerate(constants)
                ]
                return evaluate_scan(all_constants, kernels, perturbations | active_perturbations)

            outputs, apply_jvp, matmul_inputs = jax.linearize(
                evaluate_active,
                {index: constants[index] for index in active_indices},
                {path: perturbations[path] for path in active_paths},
                has_aux=True,
            )
            output_tangents = apply_jvp(
                {index: constant_tangents[index] for index in active_indices},
                {
                    path: tangent_matmul(matmul_inputs[path], kernel_tangents[path])
                    for path in active_paths
                },
            )
            return outputs, output_tangents

        return run_scan(list(jaxpr.consts), self._kernels)

    def _create_perturbations(self) -> ByPath[Float[Array, "time batch output"]]:
        return {
            path: vary_like(
                jnp.zeros((*self._leading_shape, kernel.shape[1]), self._dtype or kernel.dtype),
                kernel,
            )
            for path, kernel in self._kernels.items()
        }


def is_array(param: object) -> bool:
    """Returns whether `param` is a plain array, unlike the box of `nn.with_partitioning`."""
    return isinstance(param, jax.Array | np.ndarray)


def _get_array_params(module: nn.Module) -> ByPath[Array]:
    params = flatten_dict(module.variables.get("params", {}))
    return {module.path + path: param for path, param in params.items() if is_array(param)}
