"""The direction of the package's imports. Those inside functions and `TYPE_CHECKING` blocks count too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "fpn_trt"
# Each layer imports only from itself and from those before it.
LAYERS = [
    *("errors", "utils", "schema", "metrics", "checkpoint", "data", "graph", "frontend", "bundle", "kernels"),
    *("executors", "heads", "runtime", "modules", "quantization", "frameworks", "models", "standalone"),
    *("pickling", "api", "batch", "measure", "serving", "cli", "__main__"),
]
# The only layers whose import statements may name each library. TensorRT is loaded by name, in one module.
LIBRARY_LAYERS = {
    "onnxruntime": {"graph"},
    "triton": {"kernels"},
    "tensorrt": set(),
    "tensorrt_rtx": set(),
    "unittest": set(),
}
MODEL_PACKAGES = {"torchvision": "torchvision.models", "mmdetection": "mmdet"}  # By default, the framework's name.
FRAMEWORKS = sorted(path.parent.name for path in PACKAGE_DIRECTORY.glob("frameworks/*/adapter.py"))
MAX_ROOT_MODULE_COUNT = 8


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")


def list_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def get_layer(name):
    return name.split(".")[1]


@pytest.fixture(scope="module")
def imports():
    """(importer, imported name) pairs. The root `__init__` is left out, since it loads the public names lazily."""
    paths = {get_module_name(path): path for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))}
    del paths["fpn_trt"]
    return [(module, name) for module, path in paths.items() for name in list_imported_names(path)]


@pytest.fixture(scope="module")
def internal_imports(imports):
    """(importer, imported module) pairs within the package."""
    modules = {get_module_name(path) for path in PACKAGE_DIRECTORY.rglob("*.py")} - {"fpn_trt"}
    pairs = {(importer, name if name in modules else name.rpartition(".")[0]) for importer, name in imports}
    return sorted((importer, imported) for importer, imported in pairs if imported in modules)


def test_every_module_belongs_to_layer(imports):
    assert {get_layer(importer) for importer, _ in imports} <= set(LAYERS)


def test_modules_import_only_from_lower_layers(internal_imports):
    violations = [
        (importer, imported)
        for importer, imported in internal_imports
        if LAYERS.index(get_layer(imported)) > LAYERS.index(get_layer(importer))
    ]
    assert violations == []


def test_imports_have_no_cycle(internal_imports):
    sorter = TopologicalSorter()
    for importer, imported in internal_imports:
        sorter.add(importer, imported)
    assert "fpn_trt.api" in list(sorter.static_order())  # Raises a `CycleError` that lists the modules.


@pytest.mark.parametrize("library", LIBRARY_LAYERS)
def test_library_is_imported_only_by_its_layers(imports, library):
    assert {get_layer(importer) for importer, name in imports if is_within(name, library)} <= LIBRARY_LAYERS[library]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_model_classes_are_imported_only_by_their_framework(imports, framework):
    importers = {importer for importer, name in imports if is_within(name, MODEL_PACKAGES.get(framework, framework))}
    outsiders = {importer for importer in importers if not is_within(importer, f"fpn_trt.frameworks.{framework}")}
    assert outsiders <= {"fpn_trt.models.tiny"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_framework_subpackage_is_reached_only_through_registry(internal_imports, framework):
    package = f"fpn_trt.frameworks.{framework}"
    importers = {importer for importer, imported in internal_imports if is_within(imported, package)}
    assert {importer for importer in importers if not is_within(importer, package)} == set()


def test_root_has_few_modules():
    assert len(list(PACKAGE_DIRECTORY.glob("*.py"))) <= MAX_ROOT_MODULE_COUNT
