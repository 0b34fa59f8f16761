"""Context managers that put back a process-wide setting, which a library's import or a call has changed."""

import logging
import os
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


def on_main_thread() -> bool:
    """Return whether this is the one thread that may set signal handlers, and that runs them."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def restoring_environment() -> Iterator[None]:
    """Put `os.environ` back as it was."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@contextmanager
def restoring_logging() -> Iterator[None]:
    """Put back the settings of every logger that exists already.

    A library that is first imported meanwhile keeps the loggers that it makes, since it sets them up only once.
    """
    known = [logging.root, *list(logging.root.manager.loggerDict.values())]
    before = [
        (logger, logger.level, [*logger.handlers], [*logger.filters], logger.propagate, logger.disabled)
        for logger in known
        if isinstance(logger, logging.Logger)
    ]
    record_factory = logging.getLogRecordFactory()
    try:
        yield
    finally:
        logging.setLogRecordFactory(record_factory)
        for logger, level, *others in before:
            vars(logger).update(zip(("handlers", "filters", "propagate", "disabled"), others, strict=True))
            if logger.level != level:  # Setting a level clears every logger's cache, which is slow.
                logger.setLevel(level)


@contextmanager
def restoring_signal_handlers() -> Iterator[None]:
    """Put the signal handlers back. Off the main thread there is nothing to do."""
    before = {number: signal.getsignal(number) for number in signal.valid_signals()} if on_main_thread() else {}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and signal.getsignal(number) is not handler:  # None was set outside Python.
                signal.signal(number, handler)


@contextmanager
def restoring_interpreter() -> Iterator[None]:
    """Put back the import path, the warning filters, and the hooks for exceptions that nothing catches."""
    path, hooks = [*sys.path], (sys.excepthook, threading.excepthook)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        sys.path[:] = path
        sys.excepthook, threading.excepthook = hooks


@contextmanager
def restoring(read: Callable[[], Any], write: Callable[[Any], object]) -> Iterator[None]:
    """Call `write` afterwards with what `read` returned before."""
    before = read()
    try:
        yield
    finally:
        write(before)


def allow_many_open_files() -> None:
    """Raise the limit on open files as far as it goes, since each segment of a store holds one."""
    with suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def allowing_many_open_files() -> Iterator[None]:
    """Raise that limit until the block ends."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    allow_many_open_files()
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
