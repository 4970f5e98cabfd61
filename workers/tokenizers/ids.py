"""Token ids that behave like a list and cost like an array."""

import dis
import operator
import sys
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    IntArray = array[int]
else:
    IntArray = array  # not subscriptable before Python 3.12

# This many ids without a text are taken for boundary tokens, as in `ids + [eos]`.
_MAX_BOUNDARY_IDS = 2
_INPLACE_ADD = next(
    bytes([step.opcode, step.arg or 0])
    for step in dis.get_instructions(compile("a += b", "", "exec"))
    if step.opname == "INPLACE_ADD" or step.argrepr == "+="
)


class TokenIds(IntArray):
    """An array of ids that acts as a list. Making Python ints of the ids would halve the engine's speed.

    `text` is the text that the ids stand for, so that a sample's hash does not depend on the tokenizer.
    It follows them through sums, and is empty once it is unknown: after a slice, or a sum with a plain list.
    """

    __slots__ = ("text",)
    text: str

    @classmethod
    def of(cls, ids: Iterable[int], text: str = "") -> "TokenIds":
        result = cls("i", ids)
        result.text = text
        return result

    @property
    def knows_its_text(self) -> bool:
        return bool(self.text) or len(self) <= _MAX_BOUNDARY_IDS

    def copy(self) -> "TokenIds":
        return TokenIds.of(self, self.text)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "TokenIds":
        return self.copy()

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return TokenIds.of, (self.tobytes(), self.text)

    def __repr__(self) -> str:
        return repr(self.tolist())

    def __eq__(self, other: object) -> bool:
        return self.tolist() == other if isinstance(other, list) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return self.tolist() != other if isinstance(other, list) else super().__ne__(other)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return item if isinstance(item, int) else TokenIds.of(item, self.text if len(item) == len(self) else "")

    def __setitem__(self, index: Any, value: Any) -> None:
        length = len(self)
        super().__setitem__(index, array("i", value) if isinstance(index, slice) else value)
        if abs(len(self) - length) > _MAX_BOUNDARY_IDS:
            self.text = ""

    def __delitem__(self, index: Any) -> None:
        if isinstance(index, slice) and range(len(self))[index]:
            self.text = ""
        super().__delitem__(index)

    def extend(self, ids: Iterable[int], /) -> None:
        other = ids.copy() if isinstance(ids, TokenIds) else TokenIds.of(iter(ids))
        known, addition = self.knows_its_text and other.knows_its_text, other.text
        super().extend(other)
        # Held by a local name alone, the string grows in place. Otherwise a loop of sums would be quadratic.
        text, self.text = self.text, ""
        if known:
            text += addition
            self.text = text

    def clear(self) -> None:
        del self[:]

    def sort(self, **order: Any) -> None:
        self[:] = sorted(self, **order)

    def __iadd__(self, ids: Iterable[int]) -> "TokenIds":
        self.extend(ids)
        return self

    def __add__(self, ids: Iterable[int]) -> "TokenIds":
        return self.copy().__iadd__(ids)

    def __radd__(self, ids: Any) -> Any:
        # Python asks us before the list in `a_list += ids` too. A new array would rebind the name and leave
        # the list as it was, so that whoever else holds it would silently miss these tokens.
        caller = sys._getframe(1)
        if caller.f_code.co_code.startswith(_INPLACE_ADD, caller.f_lasti):
            return operator.iconcat(ids, self.copy())  # type: ignore[no-untyped-call]
        return TokenIds.of(ids).__iadd__(self)

    def __mul__(self, times: int) -> "TokenIds":
        return TokenIds.of(super().__mul__(times), self.text * times)

    __rmul__ = __mul__
