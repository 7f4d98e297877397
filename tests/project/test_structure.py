"""Imports follow the architecture page's table, and the manual's links lead somewhere."""

import ast
import re

import pytest

import sp_attn
from tests.launching import ROOT

PACKAGE = ROOT / "sp_attn"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def layers():
    table = (ROOT / "docs/architecture.md").read_text().split("## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return re.findall(r"`(\w+)(?:/|\.py)`", " ".join(first_cells))


def imported_by(path):
    """The package's top-level modules that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, name, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                if package == "sp_attn":
                    yield "attention" if name in ("", *sp_attn.__all__) else name


def test_imports_point_one_way():
    order = layers()
    files = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    del files[PACKAGE / "__init__.py"]
    assert sorted(order) == sorted(set(files.values()))
    upwards = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path, layer in files.items()
        for name in imported_by(path)
        if order.index(name) < order.index(layer)
    ]
    assert upwards == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
