"""Values on the wire: JSON, as a flat table of tagged nodes.

A value is a JSON scalar, or [n] for the nth node. The table keeps shared and
cyclic structure, and a long linked list costs no recursion. Decoding builds only
the types named here, so hostile bytes run no code.
"""

import array
import collections
import datetime
import decimal
import enum
import fractions
import importlib
import operator
import re
import sys
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

Node = List[Any]

_SCALARS = frozenset([type(None), bool, int, float, str])
_LONG = 1 << 64  # beyond it, hexadecimal: decimal conversion takes quadratic time
_DTYPE = re.compile(r"[<>|=][biufcSUMm]\d+(\[\w+\])?\Z")
_TYPES: Dict[str, type] = {
    t.__name__: t
    for t in (type(None), bool, int, float, complex, str, bytes, bytearray, list, tuple, set, frozenset, dict, object)
}
_MAPPINGS: Dict[str, type] = {
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
    "dict": dict,
}
# Nodes that start empty and are filled, in this order: a key is hashed only once it is whole.
_FILL_ORDER = {"object": 0, "list": 1, "deque": 1, "bytearray": 1, "array": 1, "ndarray": 1, "set": 2}
_FILL_ORDER.update(dict.fromkeys(_MAPPINGS, 2))
_KEYS: type = type({}.keys())
_VALUES: type = type({}.values())
_ITEMS: type = type({}.items())


class Objects:
    """What the codec needs to know of things that are not plain values."""

    shared: Dict[str, type]  # classes that both sides define, by name

    def by_reference(self, value: Any) -> bool:
        raise NotImplementedError

    def export(self, value: Any, encode: Callable[[Any], Any]) -> Node:
        raise NotImplementedError

    def adopt(self, node: Node, decode: Callable[[Any], Any]) -> Any:
        raise NotImplementedError


def state_of(value: Any) -> Dict[str, Any]:
    """Returns an instance's attributes, slots included."""
    state = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        for name, member in vars(cls).items():
            if type(member).__name__ == "member_descriptor" and not name.startswith("__") and hasattr(value, name):
                state[name] = getattr(value, name)
    return state


class Encoder:
    """Builds one message's table. A reply's starts with its request's values, in their present state."""

    def __init__(self, objects: Objects, known: Sequence[Any] = (), received: Sequence[Node] = ()) -> None:
        self.objects = objects
        self.received = received
        self.values = list(known)
        self.index = {id(value): i for i, value in enumerate(known)}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS and (kind is not int or -_LONG < value < _LONG):
            return value
        i = self.index.setdefault(id(value), len(self.values))
        if i == len(self.values):
            self.values.append(value)
        return [i]

    def table(self) -> List[Optional[Node]]:
        """Returns the nodes, with None for each of the request's that has not changed."""
        nodes: List[Optional[Node]] = []
        for i, value in enumerate(self.values):  # which grows meanwhile
            old = self.received[i] if i < len(self.received) else None
            if old is not None and old[0] not in _FILL_ORDER:
                nodes.append(None)
                continue
            new = self._node(value, old is None)
            same = old is not None and new == old and list(map(type, new)) == list(map(type, old))
            nodes.append(None if same else new)
        return nodes

    def _all(self, items: Any) -> List[Any]:
        items = list(items)
        return items if _SCALARS.issuperset(map(type, items)) else list(map(self.encode, items))

    def _pairs(self, items: Any) -> List[Any]:
        return self._all([part for pair in items for part in pair])

    def _node(self, value: Any, new: bool) -> Node:
        kind: Any = type(value)
        if new and self.objects.by_reference(value):
            return self.objects.export(value, self.encode)
        name, allocate = kind.__name__, kind.__new__
        if self.objects.shared.get(name) is kind:
            if isinstance(value, enum.Enum):
                return ["member", name, value.name]
            if allocate is object.__new__:
                return ["object", name] + self._pairs(state_of(value).items())
        return self._container(value) or self._atom(value) or self.objects.export(value, self.encode)

    def _container(self, value: Any) -> Optional[Node]:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["namedtuple", type(value).__name__, " ".join(value._fields)] + self._all(value)
        for base in (list, tuple, set, frozenset):
            if isinstance(value, base):
                return [base.__name__] + self._all(value)
        if isinstance(value, dict):
            tag = next(name for name, base in _MAPPINGS.items() if isinstance(value, base))
            return [tag, self.encode(getattr(value, "default_factory", None))] + self._pairs(value.items())
        if isinstance(value, collections.deque):
            return ["deque", value.maxlen] + self._all(value)
        for tag, view in (("keys", _KEYS), ("values", _VALUES), ("items", _ITEMS)):
            if isinstance(value, view):
                return [tag] + self._all(value)
        if isinstance(value, (range, slice)):
            return [type(value).__name__] + self._all((value.start, value.stop, value.step))
        return None

    def _atom(self, value: Any) -> Optional[Node]:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic):
            return ["scalar", self.encode(float(value) if isinstance(value, numpy.floating) else value.item())]
        if numpy and isinstance(value, numpy.ndarray):
            if not _DTYPE.match(value.dtype.str):
                return ["scalar", self.encode(value.tolist())]
            return ["ndarray", value.dtype.str, value.tobytes().hex()] + list(value.shape)
        if isinstance(value, int):
            return ["int", hex(value)]
        if isinstance(value, float):
            return ["scalar", float.__add__(value, -0.0)]
        if isinstance(value, str):
            return ["scalar", str.__str__(value)]
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if isinstance(value, (bytes, bytearray)):
            return ["bytes" if isinstance(value, bytes) else "bytearray", value.hex()]
        if isinstance(value, array.array):
            return ["array", value.typecode] + self._all(value)
        if isinstance(value, decimal.Decimal):
            return ["Decimal", decimal.Decimal.__str__(value)]
        if isinstance(value, fractions.Fraction):
            return ["Fraction"] + self._all((value.numerator, value.denominator))
        if isinstance(value, type) and _TYPES.get(value.__name__) is value:
            return ["type", value.__name__]
        if isinstance(value, type) and self.objects.shared.get(value.__name__) is value:
            return ["class", value.__name__]
        return self._time(value)

    def _time(self, value: Any) -> Optional[Node]:
        if isinstance(value, datetime.timedelta):
            return ["timedelta", value.days, value.seconds, value.microseconds]
        node: Node = []
        if isinstance(value, datetime.date):
            node = ["date", value.year, value.month, value.day]
        if isinstance(value, (datetime.datetime, datetime.time)):
            offset = value.utcoffset()
            zone = None if offset is None else datetime.timezone(offset)
            clock = [value.hour, value.minute, value.second, value.microsecond, self.encode(zone)]
            node = ["datetime" if node else "time"] + node[1:] + clock
        if isinstance(value, datetime.timezone):
            node = ["timezone", self.encode(value.utcoffset(None))]
        return node


def _namedtuple(name: str, fields: str, *items: Any) -> Tuple[Any, ...]:
    names = tuple(fields.split())
    members: Dict[str, Any] = {f: property(operator.itemgetter(i)) for i, f in enumerate(names) if f[0] != "_"}
    members.update(_fields=names, _asdict=lambda self: dict(zip(names, self)))
    result: Tuple[Any, ...] = type(name, (tuple,), members)(items)
    return result


def _ndarray(dtype: str, data: str, *shape: int) -> Any:
    if not _DTYPE.match(dtype):
        raise ValueError("an array of an unsupported type")
    return importlib.import_module("numpy").frombuffer(bytearray.fromhex(data), dtype).reshape(shape)


_BUILDERS: Dict[str, Callable[..., Any]] = {
    "scalar": lambda value: value,
    "int": lambda digits: int(digits, 16),
    "bytes": bytes.fromhex,
    "tuple": lambda *items: items,
    "namedtuple": _namedtuple,
    "frozenset": lambda *items: frozenset(items),
    "keys": lambda *items: dict.fromkeys(items).keys(),
    "values": lambda *items: dict(enumerate(items)).values(),
    "items": lambda *items: dict(items).items(),
    "type": _TYPES.__getitem__,
    "complex": complex,
    "range": range,
    "slice": slice,
    "Decimal": decimal.Decimal,
    "Fraction": fractions.Fraction,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "timezone": datetime.timezone,
}
_UNBUILT = object()


class Decoder:
    """Reads one message's table. A reply's changes are made to the request's own values."""

    def __init__(self, objects: Objects, nodes: List[Any], known: Sequence[Any] = (), sent: Sequence[Any] = ()) -> None:
        self.objects = objects
        self.nodes = nodes
        self.values = list(known) + [_UNBUILT] * (len(nodes) - len(known))
        for node, old in zip(nodes, sent):
            if node is not None and (node[0] != old[0] or node[0] not in _FILL_ORDER):
                raise ValueError("a change to an argument that cannot change")
        mutable = [i for i, node in enumerate(nodes) if node is not None and node[0] in _FILL_ORDER]
        for i in sorted(mutable, key=lambda i: (_FILL_ORDER[nodes[i][0]], -i)):
            self._fill(self.decode([i]), nodes[i])
        for i in reversed(range(len(nodes))):
            self.decode([i])

    def decode(self, value: Any) -> Any:
        if type(value) is not list:
            return value
        (i,) = value
        if self.values[i] is _UNBUILT:
            self.values[i] = self._build(self.nodes[i])
        return self.values[i]

    def _all(self, items: List[Any]) -> List[Any]:
        return list(map(self.decode, items)) if list in map(type, items) else items

    def _build(self, node: Node) -> Any:
        tag = node[0]
        if tag in _BUILDERS:
            return _BUILDERS[tag](*self._all(node[1:]))
        if tag == "defaultdict":
            return collections.defaultdict(self.decode(node[1]))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]()
        if tag in ("list", "set", "bytearray"):
            return _TYPES[tag]()
        if tag == "deque":
            return collections.deque(maxlen=node[1])
        if tag == "array":
            return array.array(node[1])
        if tag == "ndarray":
            return _ndarray(*node[1:])
        if tag in ("object", "class", "member"):
            cls: Any = self.objects.shared[node[1]]
            return object.__new__(cls) if tag == "object" else cls if tag == "class" else cls.__members__[node[2]]
        return self.objects.adopt(node, self.decode)

    def _fill(self, value: Any, node: Node) -> None:
        tag = node[0]
        if tag == "ndarray":
            value[...] = _ndarray(*node[1:])
        elif tag == "bytearray":
            value[:] = bytes.fromhex(node[1])
        elif tag == "list":
            value[:] = self._all(node[1:])
        elif tag == "array":
            value[:] = array.array(value.typecode, self._all(node[2:]))
        elif tag == "deque":
            value.clear()
            value.extend(self._all(node[2:]))
        elif tag == "set":
            value.clear()
            value.update(self._all(node[1:]))
        else:
            items = self._all(node[2:])
            pairs = dict(zip(items[::2], items[1::2]))
            if tag == "object":
                _restore(value, pairs)
            else:
                value.clear()
                value.update(pairs)


def _restore(value: Any, state: Dict[str, Any]) -> None:
    """Sets an instance's attributes, but lets none of them hide a method."""
    attributes = getattr(value, "__dict__", {})
    for name in [name for name in attributes if name not in state]:
        del attributes[name]
    for name, item in state.items():
        member = getattr(type(value), name, None)
        if type(member).__name__ == "member_descriptor":
            member.__set__(value, item)  # type: ignore[union-attr]
        elif not name.startswith("__") and not callable(member):
            attributes[name] = item
