"""The ids of a text, with the encoding put off until someone looks at them.

Most readers return what `process_sample` gave them unseen. The worker then encodes all their texts in one call.
"""

import ctypes
import sys
from collections.abc import Callable, MutableSequence
from typing import Any

from tokenmill.workers.tokenizers.ids import TokenIds
from tokenmill.workers.tokenizers.tokenizer import Tokenizer

_PY_BF_GETBUFFER, _PY_TPFLAGS_BASETYPE = 1, 1 << 10  # from Python's stable C interface


class _Slot(ctypes.Structure):
    _fields_ = [("slot", ctypes.c_int), ("function", ctypes.c_void_p)]


class _TypeSpec(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_int) for name in ("basicsize", "itemsize", "flags")),
        ("slots", ctypes.POINTER(_Slot)),
    ]


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)  # type: ignore[untyped-decorator]
def _get_buffer(exporter: "DeferredIds", view: int, flags: int) -> int:
    try:
        return ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(exporter.encoded()), ctypes.c_void_p(view), flags)
    except BaseException:  # ctypes would report success, with the view left unfilled
        return -1


def _buffer_base() -> type:
    """Return a base class that lends the encoded ids' buffer. Python code can do that by itself only from 3.12 on."""
    if sys.version_info >= (3, 12):
        return object
    slots = (_Slot * 2)(_Slot(_PY_BF_GETBUFFER, ctypes.cast(_get_buffer, ctypes.c_void_p)))
    make_type = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec))(("PyType_FromSpec", ctypes.pythonapi))
    return make_type(_TypeSpec(b"tokenmill.BufferBase", 0, 0, _PY_TPFLAGS_BASETYPE, slots))


class DeferredIds(_buffer_base()):  # type: ignore[misc]
    """Stands in for the `TokenIds` of `prepare(text)`, and makes them at the first use.

    It cannot be an array itself: NumPy and `array` read an array's memory directly, and would find it empty.
    """

    __slots__ = ("__weakref__", "_ids", "_prepare", "_text", "_tokenizer")

    def __init__(self, text: str, tokenizer: Tokenizer, prepare: Callable[[str], str] | None) -> None:
        self._text = text
        self._tokenizer = tokenizer
        self._prepare = prepare
        self._ids: TokenIds | None = None

    def pending_text(self, tokenizer: object, prepare: Callable[[str], str] | None) -> str | None:
        """Return the text, if nobody has looked at the ids and they are to be made in the given way."""
        return self._text if self._ids is None and self._tokenizer is tokenizer and self._prepare is prepare else None

    def encoded(self) -> TokenIds:
        if self._ids is None:
            self._ids = self._tokenizer.encode(self._prepare(self._text) if self._prepare else self._text)
            self._ids.text = self._text
        return self._ids

    @property
    def text(self) -> str:
        return self._text if self._ids is None else self._ids.text

    @text.setter
    def text(self, text: str) -> None:
        self.encoded().text = text

    def __getattr__(self, name: str) -> Any:
        return getattr(self.encoded(), name)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self.encoded())

    __class__ = property(lambda _: TokenIds)  # for isinstance
    __hash__ = None  # type: ignore[assignment]
    __radd__ = TokenIds.__radd__


def _forwarding(name: str) -> Callable[..., object]:
    method = getattr(TokenIds, name)

    def forward(deferred: DeferredIds, *arguments: object) -> object:
        ids = deferred.encoded()
        result = method(ids, *[each.encoded() if type(each) is DeferredIds else each for each in arguments])
        return deferred if result is ids else result

    return forward


# Python looks special methods up on the class, past `__getattr__`.
for _name in (
    *("len", "iter", "contains", "getitem", "setitem", "delitem", "repr", "copy", "deepcopy", "reduce_ex"),
    *("eq", "ne", "lt", "le", "gt", "ge", "add", "iadd", "mul", "rmul"),
):
    setattr(DeferredIds, f"__{_name}__", _forwarding(f"__{_name}__"))
MutableSequence.register(DeferredIds)
