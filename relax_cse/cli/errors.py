"""How the command ends."""

from relax_cse.support.errors import InputError as InputError

DONE, DIFFERENT, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
