"""Writing a recipe's YAML, so that values read back as they were given and comments stay comments."""

import os
import re
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cachecomp.tools.names import printable

_WIDTH = 116
_MOST_STEPS_UP = 2


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    # The dumper itself quotes words such as `no`. Double quotes alone can escape a line break.
    style = None if re.fullmatch(r"[A-Za-z_./][\w./-]*", text, re.ASCII) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def to_yaml(value: Any, width: int = sys.maxsize) -> str:
    """A value in YAML's flow style, such as `{size: [28, 28]}`."""
    text = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, allow_unicode=True, sort_keys=False, width=width)
    return text.strip()[1:-1].strip()


@dataclass
class RecipeWriter:
    """Collects the lines of a recipe, and what the user must be told about it.

    `depth` is a line's level of indentation.
    """

    folder: Path  # Where the recipe will lie, resolved.
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Guesses and omissions that the user must hear of.
    build_error: str | None = None  # Why it does not build yet.

    def put(self, depth: int, key: str, value: Any = None, remark: str = "", mark: str = "") -> None:
        """Write a key with its value and a comment.

        Without a value it opens a block. `mark` is an anchor, or an alias.
        """
        indent = "  " * depth
        text = "" if value is None else to_yaml(value, _WIDTH - 24).replace("\n", f"\n{indent}")
        line = " ".join(filter(None, [f"{indent}{to_yaml(key)}:", mark, text]))
        if remark and len(line) + len(remark) + 4 <= _WIDTH:
            line += f"  # {printable(remark)}"
        elif remark:
            self.comment(depth, remark)
        self.lines.append(line)

    def steps(self, depth: int, steps: list[tuple[str, dict[str, Any], str]]) -> None:
        """Write a `transforms` list. Each step is a name, its arguments and a comment."""
        self.put(depth, "transforms")
        for name, args, remark in steps:
            line = f"{'  ' * depth}  - {name}{f': {to_yaml(args)}' if args else ''}"
            self.lines.append(f"{line}  # {remark}" if remark else line)

    def comment(self, depth: int, text: str) -> None:
        """Write a comment, wrapped to the width of the file."""
        start = "  " * depth + "# "
        self.lines += textwrap.wrap(
            printable(text), _WIDTH, initial_indent=start, subsequent_indent=start, break_on_hyphens=False
        )

    def warn(self, depth: int, text: str) -> None:
        """Write a comment that `init` also prints."""
        self.warnings.append(printable(text))
        self.comment(depth, text)

    def path(self, target: Path) -> str:
        """Spell a path for the recipe. It is relative where the two are near, so that they can be moved together."""
        shared = Path(os.path.commonpath([self.folder, target]))
        if shared == shared.parent or len(self.folder.parts) - len(shared.parts) > _MOST_STEPS_UP:
            return target.as_posix()
        relative = Path(os.path.relpath(target, self.folder)).as_posix()
        return f"./{relative}" if relative.startswith("~") else relative
