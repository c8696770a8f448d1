"""Keep BLAS to one thread where its matrices are too small for more to help.

After each call, its other threads spin while they wait for the next. That slows the work between
the calls by half on an idle machine, and several times over on a busy one.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_libraries = functools.cache(ThreadpoolController)


class _SharedLimit:
    """The limit is the whole process's, so the first caller sets it and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._holders, self._limit = threading.Lock(), 0, contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.close()


_LIMIT = _SharedLimit()


def one_thread_if(condition: bool) -> contextlib.AbstractContextManager[None]:
    """A context in which BLAS uses one thread, if the condition holds."""
    return _LIMIT.held() if condition else contextlib.nullcontext()
