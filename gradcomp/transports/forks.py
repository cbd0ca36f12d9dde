"""A forked process, such as a DataLoader's worker, must not close its parent's connections.

Its garbage collector would, for any that the parent has let go of and not yet collected.
"""

import os
import weakref

_alive: weakref.WeakSet[object] = weakref.WeakSet()
_inherited: list[object] = []


def never_free_after_fork(connection: object) -> None:
    _alive.add(connection)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_alive))
