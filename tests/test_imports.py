"""Imports point down the layers that docs/architecture.md lists."""

import ast

import pytest

from tests.support import ROOT, run_python

PACKAGE = ROOT / "seq2seq_jax"
# A module may import from its own subpackage, and from the layers below it.
LAYERS = [
    {"main", "testing", "__init__"},
    {"cli"},
    {"training", "report", "export"},
    {"pretrained"},
    {"tasks"},
    {"runs"},
    {"experiment"},
    {"presets", "metrics"},
    {"models", "decoding", "data"},
    {"config", "ops"},
    {"atomic", "key_values", "signals", "sorting", "suggestions", "user_code"},
    {"array_types", "errors", "input_limits", "log", "marks", "setting_keywords"},
]
LAYER_INDEX = {name: index for index, layer in enumerate(LAYERS) for name in layer}
TASK_INTERFACE_MODULES = ("base", "registry", "plotting")


def list_files(name):
    return [*PACKAGE.glob(f"{name}.py"), *PACKAGE.glob(f"{name}/**/*.py")]


def list_imports(name):
    """Returns the file and the dotted path, as a list, of every import in the subpackage `name`."""
    imports = []
    for file in list_files(name):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imports += [(file, (prefix + alias.name).split(".")) for alias in node.names]
    return imports


def list_loaded_modules(*names):
    """Imports every module of the subpackages `names` in a new process, and lists `sys.modules`."""
    modules = [
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for name in names
        for file in list_files(name)
    ]
    process = run_python("-c", f"import sys, {', '.join(modules)}; print(*sys.modules)")
    assert process.returncode == 0, process.stderr
    loaded_modules = process.stdout.split()
    assert set(modules) <= set(loaded_modules)
    return loaded_modules


def test_every_module_has_a_layer():
    names = {file.relative_to(PACKAGE).parts[0] for file in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in names} == LAYER_INDEX.keys()


@pytest.mark.parametrize("name", sorted(LAYER_INDEX))
def test_imports_point_down(name):
    assert list_files(name)
    for file, path in list_imports(name):
        if path[0] == "seq2seq_jax" and path[1] != name:
            assert LAYER_INDEX[path[1]] > LAYER_INDEX[name], (file, path)
        assert path[0] != "absl" or name == "cli", file


@pytest.mark.parametrize("name", ["cli", "report", "training"])
def test_task_independent_code_imports_only_the_task_interface(name):
    for file, path in list_imports(name):
        if path[:2] == ["seq2seq_jax", "tasks"]:
            assert path[2] in TASK_INTERFACE_MODULES, (file, path)


def test_data_loads_no_jax():
    assert not {"jax", "flax"} & set(list_loaded_modules("data"))


def test_models_decoding_and_runs_load_no_task():
    modules = list_loaded_modules("models", "decoding", "runs", "experiment")
    assert not [module for module in modules if module.startswith("seq2seq_jax.tasks")]
