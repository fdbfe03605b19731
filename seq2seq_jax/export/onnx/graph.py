"""Builds an ONNX graph by interpreting a jaxpr, whose shapes may be symbolic."""

import ast
import contextlib
import dataclasses
import io
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr, lower_jaxpr2
from jax.typing import DTypeLike
from onnx import helper, numpy_helper

from seq2seq_jax.array_types import PyTree
from seq2seq_jax.errors import UserError
from seq2seq_jax.ops.xla_options import disable_incomplete_flags

OPSETS = (helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1))
IR_VERSION = 10
MAX_INLINE_BYTES = 2**31 - 2**24  # Protobuf's size limit, minus space for the nodes.
MIN_EXTERNAL_TENSOR_BYTES = 1_024  # Shape inference reads small tensors, so they stay inline.

_EXTERNAL_TENSOR_ALIGNMENT = 64  # onnxruntime memory-maps only aligned tensors.
# Smaller constants are deduplicated by value, and the others by identity.
_MIN_LARGE_CONSTANT_SIZE = 64
_BINARY_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}

type Dimension = Any  # An int or a symbolic dimension, for which JAX has no public type.
type Jaxpr = Any  # JAX's class for it differs between releases.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A value that the graph computes, with its name there and its shape and dtype in JAX."""

    name: str
    shape: tuple[Dimension, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


# A value whose shape and dtype are known. Constants are NumPy arrays, so that rules can fold them.
type Operand = Tensor | np.ndarray
# Any input of a node. A string is the name of another node's output.
type Value = Operand | np.generic | str
# Takes the builder, an equation's operands and its parameters. Returns a `Value` or a list of them.
type Rule = Callable[..., Any]


class GraphBuilder:
    """Accumulates the nodes and constants of one ONNX model.

    Attributes:
        rules: The translation of each JAX primitive, by name.
        external_data: After `build_model`, the content of the weights file if the constants exceed
            `MAX_INLINE_BYTES`. Otherwise it is empty.
    """

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = rules
        self.external_data = b""
        self._name_counter = itertools.count()
        self._root_nodes: list[onnx.NodeProto] = []
        self._current_nodes = self._root_nodes
        self._constants: dict[Hashable, tuple[str, np.ndarray]] = {}
        # The names of symbolic dimensions, and of vectors of them, as int64 tensors of rank 1.
        self._dimension_names: dict[str | tuple[str, ...], str] = {}
        self._memoized: dict[Hashable, tuple[np.ndarray, Any]] = {}

    def build_model(
        self,
        function: Callable[..., Mapping[str, jax.Array]],
        input_shapes: Mapping[str, jax.ShapeDtypeStruct],
        external_data_name: str = "weights",
    ) -> onnx.ModelProto:
        """Converts `function` to an ONNX model.

        Args:
            function: Returns a mapping, whose keys name the model's outputs.
            input_shapes: The shape and dtype of each argument, by name.
            external_data_name: The file, beside the model's, that will hold any `external_data`.
        """
        inputs = [Tensor(name, spec.shape, spec.dtype) for name, spec in input_shapes.items()]
        for tensor in inputs:
            for axis, size in enumerate(tensor.shape):
                if jax.export.is_symbolic_dim(size):
                    size_name = self.add_node("Shape", tensor, start=axis, end=axis + 1)
                    self._dimension_names.setdefault(str(size), size_name)
        outputs = []
        for name, value in self.trace(function, *inputs).items():
            self._root_nodes.append(helper.make_node("Identity", [self.get_name(value)], [name]))
            outputs.append(Tensor(name, value.shape, value.dtype))
        graph = helper.make_graph(
            self._root_nodes,
            name="search",
            inputs=[_make_value_info(tensor, name_dimensions=True) for tensor in inputs],
            outputs=[_make_value_info(tensor, name_dimensions=True) for tensor in outputs],
            initializer=self._make_initializers(external_data_name),
        )
        return helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION)

    # Interpreting JAX.

    def trace(self, function: Callable[..., PyTree], *operands: Operand) -> PyTree:
        """Adds the operations of a JAX function, and returns its outputs as operands."""
        shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
        make_jaxpr = jax.make_jaxpr(disable_incomplete_flags(function), return_shape=True)
        jaxpr, output_shapes = make_jaxpr(*shapes)
        if jaxpr.is_high:
            # Flags such as `jax_custom_jvp3` emit composite primitives, which have no ONNX rules.
            jaxpr = lower_jaxpr2(jaxpr)
        pruned_jaxpr, is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)
        used_operands = itertools.compress(operands, is_used)
        outputs = self.add_jaxpr(pruned_jaxpr, *used_operands, consts=jaxpr.consts)
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    def add_jaxpr(
        self, jaxpr: Jaxpr, *operands: Operand, consts: Sequence[jax.Array] | None = None
    ) -> list[Operand]:
        """Applies the rule of each equation in `jaxpr`, and returns the jaxpr's outputs."""
        constants = [np.asarray(array) for array in (jaxpr.consts if consts is None else consts)]
        environment: dict[object, Operand] = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True)
        )

        def read_atom(atom: object) -> Operand:
            if isinstance(atom, Literal):
                return np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            return environment[atom]

        for equation in jaxpr.eqns:
            rule = self.rules.get(equation.primitive.name)
            if rule is None:
                raise build_unsupported_error(f"JAX's {equation.primitive.name}")
            result = rule(self, *map(read_atom, equation.invars), **equation.params)
            outputs = result if isinstance(result, list) else [result]
            for variable, output in zip(equation.outvars, outputs, strict=True):
                if isinstance(output, str):
                    aval = variable.aval
                    output = Tensor(self._round(output, aval.dtype), aval.shape, aval.dtype)
                environment[variable] = output
        return [read_atom(atom) for atom in jaxpr.outvars]

    # Nodes.

    def add_node(self, op_type: str, *inputs: Value, **attributes: Any) -> str:
        """Adds a node that has one output, and returns the name of that output."""
        (name,) = self.add_multi_output_node(op_type, *inputs, output_count=1, **attributes)
        return name

    def add_multi_output_node(
        self, op_type: str, *inputs: Value, output_count: int, **attributes: Any
    ) -> list[str]:
        """Adds a node, and returns the names of its outputs."""
        output_names = [self._create_name() for _ in range(output_count)]
        input_names = [self.get_name(value) for value in inputs]
        self._current_nodes.append(
            helper.make_node(op_type, input_names, output_names, **attributes)
        )
        return output_names

    def cast(self, value: Value, dtype: DTypeLike) -> str:
        return self.add_node("Cast", value, to=_get_element_type(get_compute_dtype(dtype)))

    def reshape(self, value: Value, shape: Sequence[Dimension]) -> str:
        return self.add_node("Reshape", value, self.make_vector(shape), allowzero=1)

    def build_subgraph(
        self, function: Callable[..., Sequence[Operand]], *templates: Operand
    ) -> onnx.GraphProto:
        """Returns a loop body or a branch, whose inputs are shaped like `templates`."""
        inputs = [Tensor(self._create_name(), value.shape, value.dtype) for value in templates]
        nodes: list[onnx.NodeProto] = []
        with self._collect_nodes(nodes):
            outputs = [
                Tensor(self.add_node("Identity", value), value.shape, value.dtype)
                for value in function(*inputs)
            ]
        return helper.make_graph(
            nodes,
            name=self._create_name(),
            inputs=[_make_value_info(tensor) for tensor in inputs],
            outputs=[_make_value_info(tensor) for tensor in outputs],
        )

    @contextlib.contextmanager
    def _collect_nodes(self, nodes: list[onnx.NodeProto]) -> Iterator[None]:
        outer_nodes = self._current_nodes
        self._current_nodes = nodes
        try:
            yield
        finally:
            self._current_nodes = outer_nodes

    def _round(self, name: str, dtype: np.dtype) -> str:
        """Rounds a value to the precision of `dtype`, if it was computed in a wider one."""
        if get_compute_dtype(dtype) == dtype:
            return name
        return self.cast(self.add_node("Cast", name, to=_get_element_type(dtype)), dtype)

    def _create_name(self) -> str:
        return f"v{next(self._name_counter)}"

    # Constants.

    def get_name(self, value: Value, keep_dtype: bool = False) -> str:
        """Returns the name of `value`. A new constant is added, and widened unless `keep_dtype`."""
        if isinstance(value, str):
            return value
        if isinstance(value, Tensor):
            return value.name
        array = np.asarray(value)
        key: Hashable
        if array.size < _MIN_LARGE_CONSTANT_SIZE:
            key = (array.dtype, array.shape, array.tobytes())
        else:
            key = self.memoize(array, "id", id)
        if key not in self._constants:
            dtype = array.dtype if keep_dtype else get_compute_dtype(array.dtype)
            self._constants[key] = (self._create_name(), np.asarray(array, dtype))
        name, _ = self._constants[key]
        return name

    def memoize[Result](
        self, array: np.ndarray, operation: Hashable, function: Callable[[np.ndarray], Result]
    ) -> Result:
        """Returns `function(array)`, computed once per array and `operation`.

        A weight that is used twice, such as a tied embedding, is then stored once.
        """
        key = (id(array), operation)
        if key not in self._memoized:
            # The reference to `array` prevents another array from reusing its id.
            self._memoized[key] = (array, function(array))
        _, result = self._memoized[key]
        return result

    def _make_initializers(self, external_data_name: str) -> list[onnx.TensorProto]:
        """Returns the constants as tensors, and sets `external_data` if they are too large."""
        total_bytes = sum(array.nbytes for _, array in self._constants.values())
        external_data = io.BytesIO()
        tensors = []
        for name, array in self._constants.values():
            if total_bytes <= MAX_INLINE_BYTES or array.nbytes < MIN_EXTERNAL_TENSOR_BYTES:
                tensors.append(numpy_helper.from_array(array, name))
                continue
            tensor = onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=_get_element_type(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            tensor.external_data.add(key="location", value=external_data_name)
            tensor.external_data.add(key="offset", value=str(external_data.tell()))
            tensor.external_data.add(key="length", value=str(array.nbytes))
            external_data.write(array.tobytes())
            external_data.write(bytes(-array.nbytes % _EXTERNAL_TENSOR_ALIGNMENT))
            tensors.append(tensor)
        self.external_data = external_data.getvalue()
        return tensors

    # Dimensions.

    def make_vector(self, sizes: Sequence[Dimension]) -> Value:
        """Returns `sizes` as an int64 vector. Symbolic ones are computed once, outside any loop."""
        if not any(jax.export.is_symbolic_dim(size) for size in sizes):
            return np.array(sizes, np.int64)
        expressions = tuple(str(size) for size in sizes)
        if expressions not in self._dimension_names:
            with self._collect_nodes(self._root_nodes):
                # JAX prints a symbolic dimension as a Python expression, but with ^ for powers.
                trees = [ast.parse(text.replace("^", "**"), mode="eval") for text in expressions]
                elements = [self._evaluate_dimension(tree.body) for tree in trees]
                self._dimension_names[expressions] = self.add_node("Concat", *elements, axis=0)
        return self._dimension_names[expressions]

    def make_scalar(self, size: Dimension) -> str:
        return self.reshape(self.make_vector([size]), ())

    def _evaluate_dimension(self, expression: ast.expr) -> Value:
        match expression:
            case ast.Name(name):
                return self._dimension_names[name]
            case ast.UnaryOp(_, operand):
                return self.add_node("Neg", self._evaluate_dimension(operand))
            case ast.BinOp(left, operator, right):
                operands = map(self._evaluate_dimension, (left, right))
                return self.add_node(_BINARY_OPERATORS[type(operator)], *operands)
            case ast.Call(ast.Name("floordiv"), arguments):
                # ONNX's Div rounds towards zero, so the remainder is subtracted first.
                dividend, divisor = map(self._evaluate_dimension, arguments)
                remainder = self.add_node("Mod", dividend, divisor)
                return self.add_node("Div", self.add_node("Sub", dividend, remainder), divisor)
            case ast.Call(ast.Name("mod" | "min" | "max" as name), arguments):
                return self.add_node(name.title(), *map(self._evaluate_dimension, arguments))
        return np.array([ast.literal_eval(expression)], np.int64)


def get_compute_dtype(dtype: DTypeLike) -> np.dtype:
    """Returns the dtype that holds values of `dtype` in the graph.

    onnxruntime has few CPU kernels for narrow types, such as bfloat16 and int16, or for uint32.
    """
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype("float32")
    if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:
        return np.dtype("int32")
    return np.dtype("int64") if dtype == np.uint32 else dtype


def build_unsupported_error(operation: str) -> UserError:
    return UserError(f"the model uses {operation}, which --format=onnx lacks; use --format=jax")


def _get_element_type(dtype: np.dtype) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def _make_value_info(tensor: Tensor, name_dimensions: bool = False) -> onnx.ValueInfoProto:
    """Declares an input or output of a graph.

    Only the outermost graph names its symbolic dimensions, since onnxruntime assumes that
    dimensions with the same name are equal.
    """
    shape: list[int | str | None] = []
    for size in tensor.shape:
        if jax.export.is_symbolic_dim(size):
            shape.append(str(size) if name_dimensions else None)
        else:
            shape.append(int(size))
    element_type = _get_element_type(get_compute_dtype(tensor.dtype))
    return helper.make_tensor_value_info(tensor.name, element_type, shape)
