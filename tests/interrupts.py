"""Raising KeyboardInterrupt at a chosen line of ckpt, as Ctrl-C would."""

import collections
import contextlib
import sys
from pathlib import Path
from unittest import mock

import ckpt
from ckpt import software_gpu

# An interrupt in `contextlib` leaves one of ckpt's context managers half done.
FILES = str(Path(ckpt.__file__).parent), contextlib.__file__
SOFTWARE_GPU = str(Path(software_gpu.__file__).parent)  # it stands for the driver, which no signal breaks into


def is_traced(frame):
    return frame.f_code.co_filename.startswith(FILES) and not frame.f_code.co_filename.startswith(SOFTWARE_GPU)


def traced(action, on_line):
    """Only in this thread, since a signal too reaches only the main one."""

    def in_frame(frame, event, argument):
        if event == "line":
            on_line((frame.f_code, frame.f_lineno))
        return in_frame

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: in_frame if is_traced(frame) else None)
    try:
        action()
    finally:
        sys.settrace(before)


def lines_of(action):
    """How often each line runs."""
    counts = collections.Counter()
    traced(action, lambda line: counts.update([line]))
    return counts


def interrupted(action, line, time):
    """The exception that comes out if that run of that line is interrupted. None if nothing does."""
    left = [time]

    def on_line(running):
        if running == line:
            left[0] -= 1
            if not left[0]:
                raise KeyboardInterrupt

    # A tracer can raise as an `except` block is left, which a signal cannot. Python then counts that block's exception
    # as being handled for good, and holds its frames. A generator has its own such record, which ends with it.
    def outcome():
        try:
            traced(action, on_line)
        except BaseException as error:
            yield error

    # Python prints an interrupt in a finalizer and lets go of it. pytest would hold it, and so the finalized object.
    report = sys.unraisablehook
    with mock.patch("sys.unraisablehook", lambda lost: lost.exc_type is KeyboardInterrupt or report(lost)):
        return next(outcome(), None)
