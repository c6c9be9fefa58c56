"""Stand-ins for objects that stay in the other process.

A handle never shows the other side what a test compares it with: equality is
decided here, and an operator crosses only where both operands are already there.
"""

from typing import Any, Callable, Generator, Iterator

Ask = Callable[..., Any]

UNARY = ("neg", "pos", "abs", "invert")
BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
ORDER = ("lt", "le", "gt", "ge")


class Handle:
    """An object of the other side's."""

    __slots__ = ("_rf_ask", "_rf_attribute", "_rf_built", "_rf_by_state", "_rf_id", "_rf_name", "_rf_trusted_class")
    _rf_ask: Ask
    _rf_id: int
    _rf_name: str
    _rf_attribute: str  # the name that it was last fetched by
    _rf_by_state: bool  # its class defines equality
    _rf_trusted_class: bool  # it is a class that the tests asked for by name
    _rf_built: bool  # the tests made it from such a class, and never got it as an answer

    def __init__(self, ask: Ask, number: int, name: str, by_state: bool) -> None:
        self._rf_ask, self._rf_id, self._rf_name, self._rf_by_state = ask, number, name, by_state
        self._rf_trusted_class = self._rf_built = False
        self._rf_attribute = ""

    def __getattr__(self, name: str) -> Any:
        if name == "__name__":
            return self._rf_name
        # Libraries probe for hooks such as __array_interface__, which they would then trust.
        if name.startswith(("__", "_rf_")):
            raise AttributeError(name)
        value = self._rf_ask("getattr", self, name)
        if isinstance(value, Handle):
            value._rf_attribute = name
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_rf_"):
            object.__setattr__(self, name, value)
        else:
            self._rf_ask("setattr", self, name, value)

    def __eq__(self, other: object) -> bool:
        if self is other or not self._rf_by_state:
            return self is other
        cls, state, base = self._rf_ask("state", self)
        if not isinstance(other, Handle):
            return base is not None and not isinstance(base, Handle) and bool(base == other)
        other_cls, other_state, other_base = other._rf_ask("state", other)
        return cls is other_cls and bool(state == other_state and base == other_base)

    def __hash__(self) -> int:
        return hash(self._rf_name if self._rf_by_state else self._rf_id)

    def __bool__(self) -> bool:
        return self._rf_ask("bool", self) is True

    def __len__(self) -> int:
        return int(self._rf_ask("len", self))

    def __iter__(self) -> Any:
        return self._rf_ask("iter", self)

    def __reversed__(self) -> Any:
        return self._rf_ask("reversed", self)

    def __contains__(self, item: Any) -> bool:
        if self._rf_built:
            return self._rf_ask("contains", self, item) is True
        return any(each is item or each == item for each in self)

    def __getitem__(self, key: Any) -> Any:
        return self._rf_ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._rf_ask("setitem", self, key, value)

    def __delitem__(self, key: Any) -> None:
        self._rf_ask("delitem", self, key)

    def __str__(self) -> str:
        return str(self._rf_ask("str", self))

    def __repr__(self) -> str:
        return str(self._rf_ask("repr", self))

    def __enter__(self) -> Any:
        return self._rf_ask("enter", self)

    def __exit__(self, kind: object, error: object, trace: object) -> bool:
        # It may swallow an exception, but never a test's failure.
        return self._rf_ask("exit", self, error) is True and not isinstance(error, AssertionError)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._rf_ask("deepcopy", self)

    def __copy__(self) -> Any:
        return self._rf_ask("copy", self)


class CallableHandle(Handle):
    """A function, or an object that acts as one."""

    __slots__ = ()

    def __call__(*args: Any, **kwargs: Any) -> Any:  # a keyword may be named self
        return args[0]._rf_ask("call", *args, **kwargs)


class ClassHandle(CallableHandle):
    """A class, whose instances stay on the other side even when they extend a builtin."""

    __slots__ = ()

    def __call__(*args: Any, **kwargs: Any) -> Any:
        made = args[0]._rf_ask("construct", *args, **kwargs)
        if isinstance(made, Handle):
            made._rf_built = args[0]._rf_trusted_class
        return made

    def __instancecheck__(self, instance: Any) -> bool:
        if isinstance(instance, Handle):
            return self._rf_ask("isinstance", instance, self) is True
        return isinstance(instance, tuple) and type(instance).__name__ == self._rf_name

    def __subclasscheck__(self, cls: Any) -> bool:
        return isinstance(cls, Handle) and self._rf_ask("issubclass", cls, self) is True


class IteratorHandle(Handle):
    """An iterator, advanced one item at a time so that endless ones work."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._rf_ask("next", self)


def generator(handle: Handle) -> Generator[Any, Any, Any]:
    """A real generator that follows the other side's."""
    sent = None
    while True:
        try:
            item = handle._rf_ask("next", handle) if sent is None else handle._rf_ask("send", handle, sent)
        except StopIteration as stop:
            return stop.value
        sent = yield item


async def coroutine(handle: Handle) -> Any:
    """A real coroutine that runs the other side's to its end."""
    return handle._rf_ask("await", handle)


def _unary(name: str) -> Callable[[Handle], Any]:
    return lambda self: self._rf_ask(name, self)


def _binary(name: str, reflected: bool) -> Callable[[Handle, Any], Any]:
    def method(self: Handle, other: Any) -> Any:
        # abs(answer - expected) < tolerance must not be the answer's to decide.
        if not isinstance(other, Handle) and (not self._rf_built or name == "sub" or name in ORDER):
            return NotImplemented
        return self._rf_ask(name, other, self) if reflected else self._rf_ask(name, self, other)

    return method


for _name in UNARY:
    setattr(Handle, "__" + _name + "__", _unary(_name))
for _name in BINARY + ORDER:
    setattr(Handle, "__" + _name + "__", _binary(_name, False))
for _name in BINARY:
    setattr(Handle, "__r" + _name + "__", _binary(_name, True))
