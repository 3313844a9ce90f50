"""The failures that regrow explains itself. Each message says what was wrong, where, and what to do."""


class RegrowError(Exception):
    """A failure whose message explains it fully, so the command line shows no traceback."""

    exit_status = 1


class InputError(RegrowError, ValueError):
    """A setting, file or argument cannot be used as it is."""

    exit_status = 2


class RunError(RegrowError, RuntimeError):
    """A job that started well could not go on: the loss diverged, the disk filled up, a process died."""


class LostContactError(RuntimeError):
    """Another process of the job has ended. That one's failure is the one to explain."""


class Interrupted(RegrowError):
    """A signal stopped the run, and the same command resumes it."""

    exit_status = 75
