"""The read-only state that the branches of one step share."""

from typing import Any, NoReturn


def _refuse(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise TypeError("A branch's state is shared and read-only. Use copy.deepcopy(state) for a private copy.")


class FrozenDict(dict[Any, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies are plain, and so writable."""
        return dict, (), None, None, iter(self.items())


class FrozenList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class FrozenSet(set[Any]):
    """It is still a `set`, so that a branch that returns it stores a set, and its copies are writable."""

    __slots__ = ()
    __iand__ = __ior__ = __isub__ = __ixor__ = add = clear = discard = pop = remove = update = _refuse
    difference_update = intersection_update = symmetric_difference_update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)

    def __repr__(self) -> str:
        return repr(set(self))


def freeze(value: Any) -> Any:
    """Use up a freshly decoded value. Parts are replaced in place, so it is never in memory twice."""
    kind = type(value)
    if kind is set:
        return FrozenSet(value)
    if kind is not dict and kind is not list:
        return value
    for key, part in value.items() if kind is dict else enumerate(value):
        if type(part) is dict or type(part) is list or type(part) is set:
            value[key] = freeze(part)
    return FrozenDict(value) if kind is dict else FrozenList(value)
