"""What labels and categories share: ordering and listing a vocabulary."""

from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

from cachecomp.sources.table.fields.field import SPELLINGS, Fitted
from cachecomp.sources.table.spelling import NUMERAL
from cachecomp.sources.table.vocabulary import Spellings

TextsIn = Callable[[Sequence[int]], dict[int, set[str]]]  # The distinct texts of some columns, at the cost of a pass.


def in_order(names: Iterable[str]) -> list[str]:
    """Sort names: as numbers if all are numbers, and else as text."""
    ordered = sorted(names)
    if all(map(NUMERAL.fullmatch, ordered)):
        ordered.sort(key=lambda name: Decimal(name.replace(",", ".")))
    return ordered


def fitted_vocabulary(names: list[str]) -> Fitted:
    """The fitted values of a vocabulary: its names as users see them, and as the file spells them."""
    return {"classes": list(map(Spellings(names).shown, names)), SPELLINGS: names}
