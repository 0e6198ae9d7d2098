#!/usr/bin/env python3
"""Fails if modules of one crate import each other in a cycle.

A module and its children count as one, so the rule applies among the siblings at each level. Tests are left out.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

NOT_CODE = re.compile(r"//.*|#\[cfg\(test\)\]\nmod \w+ \{[\s\S]*")
TOKEN = re.compile(r"\w+|::|\S")


def expand(tokens: list[str], at: int, prefix: Module) -> tuple[list[Module], int]:
    """Returns the paths in the use tree that starts at `at`, and where it ends."""
    if tokens[at] == "{":
        paths: list[Module] = []
        while tokens[at] != "}":
            at += 1
            if tokens[at] != "}":
                found, at = expand(tokens, at, prefix)
                paths += found
        return paths, at + 1
    path = (*prefix, tokens[at])
    if tokens[at + 1] == "::":
        return expand(tokens, at + 2, path)
    return [path], at + (3 if tokens[at + 1] == "as" else 1)


def code_of(file: Path) -> str:
    return NOT_CODE.sub("", file.read_text())


def imports(file: Path, module: Module) -> Iterator[Module]:
    """Yields the paths that the file names in its own crate, from the crate's root."""
    tokens = TOKEN.findall(code_of(file))
    for at, token in enumerate(tokens):
        if token in ("crate", "super") and tokens[at + 1] == "::" and tokens[at - 1] != "::":
            for path in expand(tokens, at, ())[0]:
                parents = path.count("super")
                yield path[1:] if token == "crate" else module[: len(module) - parents] + path[parents:]


def names_in(file: Path, module: Module) -> Iterator[tuple[Module, Module]]:
    """Yields each name that the file takes from a child, and where that name is defined."""
    for tree in re.findall(r"\buse (?:self::)?([^;]+;)", code_of(file)):
        for path in expand(TOKEN.findall(tree), 0, ())[0]:
            if len(path) > 1 and path[0] not in ("crate", "super"):
                yield (*module, path[-1]), module + path


def cycles(source: Path) -> Iterator[list[Module]]:
    files: dict[Module, Path] = {}
    for file in source.rglob("*.rs"):
        parts = file.relative_to(source).with_suffix("").parts
        if "tests" not in parts and parts != ("main",):
            files[() if parts == ("lib",) else parts] = file
    defined = {name: path for module, file in files.items() for name, path in names_in(file, module)}

    graph: dict[Module, set[Module]] = defaultdict(set)
    for module, file in files.items():
        for path in imports(file, module):
            target = path if path in files else defined.get(path, path)
            for depth in range(1, min(len(module), len(target)) + 1):
                if module[:depth] != target[:depth]:
                    graph[module[:depth]].add(target[:depth])
                    break
    while True:
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            graph[cycle[0]].remove(cycle[1])
            yield cycle
        else:
            return


def main() -> int:
    root = Path(__file__).resolve().parent.parent
    found = False
    for source in [root / "src", *sorted(root.glob("crates/*/src"))]:
        for cycle in cycles(source):
            found = True
            print(f"{source.relative_to(root)}: {' -> '.join('::'.join(module) for module in cycle)}")
    return int(found)


if __name__ == "__main__":
    sys.exit(main())
