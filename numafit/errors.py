"""The errors that numafit reports to a person, with no traceback."""


class NumafitError(Exception):
    """Something failed; the message names the cause. Commands exit with 1."""


class InputError(NumafitError):
    """A file, flag or object is wrong; the message says where and why. Commands exit with 2."""
