import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "cachecomp"
FLOORS = [
    "errors text machine tuning",
    "kernels",
    "store",
    "steps",
    "batch",
    "cache sources",
    "recipe",
    "compiler loader",
    "tools",
    "cli",
    "__init__ __main__",
]
LEVELS = {name: level for level, names in enumerate(FLOORS) for name in names.split()}


def test_each_floor_imports_only_from_those_under_it():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cachecomp."):
                other = node.module.split(".")[1]
                if other != own and LEVELS[other] >= LEVELS[own]:
                    upward.append(f"{path.name} imports {node.module}")
    assert upward == []
