"""No circle of imports, in a crate or in the package, other than a parent with its children."""

import ast
import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def module_of(path, root):
    parts = path.relative_to(root).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "main", "__init__") else parts


def flatten(tree):
    """The paths of a `use` tree, such as `a::{b, c::d}`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        members = (group[1] + member.strip() for member in group[2].split(",") if member.strip())
        tree = tree.replace(group[0], ",".join(members), 1)
    return [tuple(path.split(" as ")[0].strip().split("::")) for path in tree.split(",")]


def rust_imports(root):
    """For each module, the absolute paths that it names outside its tests and comments."""
    sources = {module_of(path, root): path.read_text() for path in root.rglob("*.rs")}
    imports = {}
    for module, text in sources.items():
        text = re.sub(r"//.*", "", text.partition("#[cfg(test)]\nmod tests {")[0])
        paths = [path for tree in re.findall(r"\buse ([^;<]+);", text) for path in flatten(tree)]
        inline = re.findall(r"(?<![$:])\b(?:crate|super)(?:::\w+)+", text)
        paths += [tuple(path.split("::")) for path in inline]
        starts = {"crate": (), "super": module[:-1], "self": module}
        imports[module] = set()
        for first, *rest in paths:
            start = starts.get(first, (*module, first))
            while rest[:1] == ["super"]:
                start, rest = start[:-1], rest[1:]
            if start in sources:
                imports[module].add((*start, *rest))
    return imports


def python_imports(root):
    """Those inside functions and for type checkers count too."""
    imports = defaultdict(set)
    for path in (*root.rglob("*.py"), *root.rglob("*.pyi")):
        own = imports[module_of(path, root)]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = getattr(node, "module", None) or ""
                names = (f"{start}.{it.name}".strip(".").split(".") for it in node.names)
                own.update(tuple(name[1:]) for name in names if name[0] == root.name)
    return imports


def home(path, imports):
    """The module that defines what a path names, through any modules that pass it on."""
    module = next(path[:end] for end in range(len(path), -1, -1) if path[:end] in imports)
    name = path[len(module) :][:1]
    source = next((it for it in imports[module] if it[-1:] == name and it[:-1] != module), None)
    return module if source is None else home(source, imports)


def find_circle(imports):
    """An import between two subtrees counts as one between their roots."""
    graph = defaultdict(set)
    for module, paths in imports.items():
        for target in (home(path, imports) for path in paths):
            pairs = enumerate(zip(module, target, strict=False), 1)
            if depth := next((at for at, (ours, theirs) in pairs if ours != theirs), None):
                graph["::".join(module[:depth])].add("::".join(target[:depth]))
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("crate", [*ROOT.glob("crates/*/src"), ROOT / "examples/gpt/src"], ids=str)
def test_a_crate_has_no_circle(crate):
    assert find_circle(rust_imports(crate)) is None


def test_the_package_has_no_circle():
    assert find_circle(python_imports(ROOT / "python/surefoot")) is None


def test_a_circle_is_found_through_a_parent_and_between_subtrees(tmp_path):
    (tmp_path / "b").mkdir()
    files = {
        "lib.rs": "pub use a::A;",
        "a.rs": "use crate::b::{c::{C, D}};",
        "b/mod.rs": "",
        "b/c.rs": "",
        "b/d.rs": "fn f(_: crate::A) {}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert set(find_circle(rust_imports(tmp_path))) == {"a", "b"}
