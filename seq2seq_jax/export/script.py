"""Builds an export's predict.py: one file that imports nothing from this library."""

import ast
import importlib
import inspect

from seq2seq_jax.export import predict

SCRIPT_FILE = "predict.py"


def build_script() -> bytes:
    """Returns the source of `predict`, with each library module that it imports inlined.

    Those modules may import only each other, the standard library and the export's own
    requirements, and their top-level names must be distinct. An export is deployed on other
    machines, so its code must run on Python 3.11.
    """
    return _inline_imports(inspect.getsource(predict), inlined_names=set()).encode()


def _inline_imports(source: str, inlined_names: set[str]) -> str:
    """Replaces the first import of each library module with its source, and deletes the others."""
    lines = source.split("\n")
    for statement in ast.parse(source).body:
        match statement:
            case ast.ImportFrom(module=str(name)) if name.startswith("seq2seq_jax."):
                inlined_source = ""
                if name not in inlined_names:
                    inlined_names.add(name)
                    module_source = inspect.getsource(importlib.import_module(name))
                    module_source = _inline_imports(module_source, inlined_names)
                    inlined_source = f"\n# Begin {name}\n{module_source}\n# End {name}"
                # The list keeps its length, so that the line numbers of later imports stay valid.
                for index in range(statement.lineno - 1, statement.end_lineno or 0):
                    lines[index] = ""
                lines[statement.lineno - 1] = inlined_source
    return "\n".join(lines)
