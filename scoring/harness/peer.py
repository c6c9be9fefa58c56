"""One end of the channel between the tests and the completion. Either end may call the other."""

import builtins
import json
import operator
import struct
import sys
import threading
import types
from os import write  # by name, so that code that patches os leaves the channel alone
from typing import Any, Callable, Dict, List, Optional, Tuple

from . import handles
from .values import Decoder, Encoder, Node, Objects

MAX_MESSAGE = 256 << 20
_HEADER = struct.Struct("<I")
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_loads = json.JSONDecoder().decode

# Modules whose exceptions cross as themselves. Test frameworks are absent on
# purpose: a completion must not be able to raise their "skip".
_ERROR_MODULES = ("builtins", "decimal", "json.decoder", "queue", "re", "statistics", "struct", "binascii")
_HANDLES = {
    "class": handles.ClassHandle,
    "callable": handles.CallableHandle,
    "iterator": handles.IteratorHandle,
}

# What either side may ask of an object that it holds a handle on.
OPERATIONS: Dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "bool": bool,
    "len": len,
    "iter": iter,
    "next": next,
    "reversed": reversed,
    "str": str,
    "repr": repr,
    "send": lambda generator, value: generator.send(value),
}
for _name in ("contains", "getitem", "setitem", "delitem") + handles.UNARY + handles.BINARY + handles.ORDER:
    OPERATIONS[_name] = getattr(operator, "__" + _name + "__")


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[write(descriptor, data) :]


class Peer(Objects):
    """The part that both ends share. Subclasses move the bytes and say what they serve."""

    def __init__(self) -> None:
        self.shared = {}
        self.lock = threading.RLock()
        self.exported: List[Any] = []
        self.numbers: Dict[int, int] = {}  # by id(), of what is exported
        self.adopted: Dict[int, Any] = {}  # by the other side's number
        self.origins: Dict[int, int] = {}  # by id(), of what is adopted

    def read(self, size: int) -> bytes:
        raise NotImplementedError

    def write(self, data: bytes) -> None:
        raise NotImplementedError

    def perform(self, operation: str, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> Any:
        raise NotImplementedError

    def abandon(self, reason: str) -> Any:
        """Ends the process, since the other side is gone or makes no sense."""
        raise NotImplementedError

    def screen(self, error: BaseException, operation: str, args: Tuple[Any, ...]) -> BaseException:
        """Returns what to raise here for an exception of the other side's."""
        return error

    def send(self, message: List[Any]) -> None:
        data = _dumps(message).encode("ascii")
        self.write(_HEADER.pack(len(data)) + data)

    def receive(self) -> Any:
        (size,) = _HEADER.unpack(self.read(_HEADER.size))
        if size > MAX_MESSAGE:
            raise ValueError(f"a message of {size} bytes")
        return _loads(self.read(size).decode("ascii"))

    def ask(*everything: Any, **kwargs: Any) -> Any:
        """Performs an operation on the other side, serving its callbacks meanwhile."""
        self, operation, args = everything[0], everything[1], everything[2:]
        with self.lock:
            encoder = Encoder(self)
            head = [list(map(encoder.encode, args)), {name: encoder.encode(v) for name, v in kwargs.items()}]
            nodes = encoder.table()
            try:
                self.send(["ask", operation, head, nodes])
                kind, *body = self.receive()
                while kind == "ask":
                    self.serve(*body)
                    kind, *body = self.receive()
                result = Decoder(self, body[1], encoder.values, nodes).decode(body[0])
                if kind == "return":
                    return result
                if not isinstance(result, BaseException):
                    raise TypeError("an answer of an unknown kind")
            except Exception as error:
                self.abandon(f"{type(error).__name__}: {error}")
        raise self.screen(result, operation, args)

    def serve(self, operation: str, head: Any, nodes: List[Node]) -> None:
        decoder = Decoder(self, nodes)
        args = tuple(map(decoder.decode, head[0]))
        kwargs = {name: decoder.decode(value) for name, value in head[1].items()}
        try:
            kind, result = "return", self.perform(operation, args, kwargs)
        except BaseException as error:
            kind, result = "raise", error
        encoder = Encoder(self, decoder.values, nodes)
        self.send([kind, encoder.encode(result), encoder.table()])

    def by_reference(self, value: Any) -> bool:
        return id(value) in self.origins or id(value) in self.numbers

    def number(self, value: Any) -> int:
        """Keeps an object here, for the other side to hold a handle on."""
        number = self.numbers.setdefault(id(value), len(self.exported))
        if number == len(self.exported):
            self.exported.append(value)
        return number

    def export(self, value: Any, encode: Callable[[Any], Any]) -> Node:
        if id(value) in self.origins:
            return ["yours", self.origins[id(value)]]
        if isinstance(value, BaseException):
            public = [(k, encode(v)) for k, v in vars(value).items() if not k.startswith("_")]
            return ["error", encode(type(value)), _text(value), encode(value.args), public]
        if isinstance(value, type) and issubclass(value, BaseException):
            if _standard_error(value.__module__, value.__name__) is value:
                return ["standard", value.__module__, value.__name__]
            bases = [encode(base) for base in value.__bases__ if issubclass(base, BaseException)]
            return ["mirror", self.number(value), value.__name__, bases]
        name = (
            value.__name__ if isinstance(value, (type, types.FunctionType, types.MethodType)) else type(value).__name__
        )
        equality: object = type(value).__eq__
        by_state = equality is not object.__eq__ and not callable(value)
        return ["mine", self.number(value), name, _kind(value), by_state]

    def adopt(self, node: Node, decode: Callable[[Any], Any]) -> Any:
        tag = node[0]
        if tag == "yours":
            return self.exported[node[1]]
        if tag == "standard":
            return _standard_error(node[1], node[2]) or Exception
        if tag == "error":
            return _error(decode(node[1]), node[2], decode(node[3]), [(k, decode(v)) for k, v in node[4]])
        number, name = int(node[1]), str(node[2])
        if number not in self.adopted:
            made: Any
            if tag == "mirror":
                bases = tuple(_error_class(decode(base)) for base in node[3])
                made = type(name, bases, {"__str__": _mirrored_text, "__module__": "solution"})
            else:
                made = _HANDLES.get(node[3], handles.Handle)(self.ask, number, name, node[4] is True)
                if node[3] in ("generator", "coroutine"):
                    self.origins[id(made)] = number
                    self.adopted[~number] = made  # keeps its id taken
                    made = handles.generator(made) if node[3] == "generator" else handles.coroutine(made)
            self.adopted[number], self.origins[id(made)] = made, number
        elif isinstance(self.adopted[number], handles.Handle):
            self.adopted[number]._rf_built = False
        return self.adopted[number]


def _kind(value: Any) -> str:
    if isinstance(value, type):
        return "class"
    if isinstance(value, types.GeneratorType):
        return "generator"
    if isinstance(value, types.CoroutineType):
        return "coroutine"
    return "iterator" if hasattr(type(value), "__next__") else "callable" if callable(value) else "plain"


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _mirrored_text(error: BaseException) -> str:
    return str(vars(error).get("_rf_text", BaseException.__str__(error)))


def _standard_error(module: str, name: str) -> Optional[type]:
    cls = getattr(sys.modules.get(module, builtins), name, None) if module in _ERROR_MODULES else None
    return cls if isinstance(cls, type) and issubclass(cls, BaseException) else None


def _error_class(cls: Any) -> Any:
    if not (isinstance(cls, type) and issubclass(cls, BaseException)):
        raise TypeError("an exception of a class that is none")
    return cls


def _error(cls: Any, text: str, args: Tuple[Any, ...], attributes: List[Tuple[str, Any]]) -> Any:
    error = _error_class(cls).__new__(cls, *args)
    # The builtin base sets fields such as errno and value; any other __init__ has run already.
    base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    try:
        base.__init__(error, *args)
    except TypeError:
        error.args = args
    vars(error).update((k, v) for k, v in attributes if not k.startswith("_") and not callable(getattr(cls, k, None)))
    vars(error)["_rf_text"] = str(text)
    return error
