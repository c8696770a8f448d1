"""Rules on the source's structure that the import contracts cannot state."""

import ast
import collections
import re
from pathlib import Path

import pytest

import pmle

ROOT = Path(pmle.__file__).parent
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """The private names that a module defines, and those that it reads from other objects."""
    defined, read = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls" | "sys")):
                pass
            case ast.Attribute(attr=name) | ast.alias(name=name):
                read.add(name)
    return set(filter(is_private, defined)), set(filter(is_private, read)) - NAMED_TUPLE_METHODS


def test_no_package_reads_another_packages_private_names():
    defined, read = collections.defaultdict(set), collections.defaultdict(set)
    for path in ROOT.rglob("*.py"):
        package = path.relative_to(ROOT).parts[0]
        its_own, others = private_names(ast.parse(path.read_text()))
        defined[package] |= its_own
        read[package] |= others
    assert read["fitting"]
    assert {package: names - defined[package] for package, names in read.items()} == {
        package: set() for package in read
    }


@pytest.mark.parametrize("init", sorted(ROOT.glob("*/**/__init__.py")), ids=lambda p: p.parent.name)
def test_a_folder_says_what_each_of_its_files_is_for(init):
    described = set(re.findall(r"`(\w+)`", ast.get_docstring(ast.parse(init.read_text()))))
    entries = {path.stem for path in init.parent.iterdir() if path.stem[0] not in "_."}
    assert entries - described == set()


def test_the_architecture_page_names_real_files():
    page = (ROOT.parent / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]+)`", page)
    assert len(paths) > 30
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT.parent / p).exists())] == []
