"""Change attributes of objects for a while."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def replaced(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    """Each change is an object, a name and a value. It is made on the instance, past any `__setattr__`."""
    missing = object()
    before = [vars(owner).get(name, missing) for owner, name, _ in changes]
    for owner, name, value in changes:
        vars(owner)[name] = value
    try:
        yield
    finally:
        for (owner, name, _), value in zip(changes, before, strict=True):
            if value is missing:
                del vars(owner)[name]
            else:
                vars(owner)[name] = value


def in_mode(model: Any, training: bool) -> AbstractContextManager[None]:
    """Unlike `train()` and `eval()`, this gives each module its own mode back."""
    return replaced(*((module, "training", training) for module in model.modules()))
