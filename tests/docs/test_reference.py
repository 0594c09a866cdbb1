"""The manual's links, and its agreement with the code's names and messages."""

import ast
import re
import tomllib

import pytest
import typer

import fpn_trt
from fpn_trt.bundle.archive import Manifest
from fpn_trt.cli import app
from fpn_trt.models.config import ExportConfig
from fpn_trt.schema import spec
from fpn_trt.schema.options import Options, Quantization
from fpn_trt.utils.validation import FrozenModel
from tests.support.manual import DOCS, PAGES, README
from tests.support.processes import ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
MANUAL = "".join(page.read_text() for page in PAGES)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_string_literals(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (path := page.parent / (target or page.name)).exists()
        assert not anchor or anchor in list_anchors(path)


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"{page.name}) |" not in README.read_text()] == []


def test_commands_page_lists_every_command():
    text = (DOCS / "commands.md").read_text()
    assert [name for name in typer.main.get_command(app).commands if f"| `{name}` |" not in text] == []


def test_manual_names_exactly_the_command_options():
    commands = [group := typer.main.get_command(app), *group.commands.values()]
    options = {name for command in commands for item in command.params for name in [*item.opts, *item.secondary_opts]}
    pages = [page for page in PAGES if page.name not in ("benchmarks.md", "without-python.md")]  # They run other tools.
    text = re.sub(
        r"^(python|curl|tritonserver) .*|`pip [^`]*`",
        "",
        "".join(page.read_text() for page in pages),
        flags=re.MULTILINE,
    )
    expected = {name for name in options if name.startswith("--")} | {"--help"}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) == expected


@pytest.mark.parametrize(
    ("page", "names"), [("api.md", fpn_trt.__all__), ("install.md", EXTRAS)], ids=["api", "extras"]
)
def test_reference_page_covers_every_name(page, names):
    text = (DOCS / page).read_text()
    assert [name for name in names if not re.search(f"`(fpn_trt.)?{name}[`(]", text)] == []


def test_install_commands_name_existing_extras():
    assert set(",".join(re.findall(r'pip install "\.\[(.*?)\]"', MANUAL)).split(",")) <= EXTRAS.keys()


def test_bundle_page_names_every_field():
    classes = [value for value in vars(spec).values() if isinstance(value, type) and issubclass(value, FrozenModel)]
    fields = {name for cls in [*classes, Manifest, Options, Quantization] for name in cls.model_fields}
    assert fields - set(re.findall(r"`(\w+)`", (DOCS / "bundle.md").read_text())) == set()


def test_architecture_page_names_existing_files():
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", (DOCS / "architecture.md").read_text())
    paths = [path for path in paths if "NAME" not in path]
    assert len(paths) > 10
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "fpn_trt" / path).exists())] == []


def test_example_config_explains_every_key():
    keys = re.findall(r"^(?:# )?([a-z_]+): ", (ROOT / "configs/fine_tuned.yaml").read_text(), re.MULTILINE)
    assert set(keys) == ExportConfig.model_fields.keys()


def test_troubleshooting_page_quotes_real_messages():
    literals = "\n".join(text for path in (ROOT / "fpn_trt").rglob("*.py") for text in list_string_literals(path))
    cells = re.findall(r"^\| (`.*?`) \|", (DOCS / "troubleshooting.md").read_text(), re.MULTILINE)
    phrases = [phrase for cell in cells for phrase in re.findall("`(.*?)`", cell)]
    assert len(phrases) > 10
    assert [phrase for phrase in phrases if phrase not in literals] == []
