"""A list of stored values that refuses to be edited."""

from typing import Any, NoReturn


class ReadOnlyList(list[Any]):
    """A list that raises when it is edited, since an edit could not reach the stored rows.

    Its copies are plain lists.
    """

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "Editing this list would not change what the Cache gives. Edit a copy, `list(...)`; or change the dataset "
            "and build again, which decodes nothing anew."
        )

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
