"""How the command ends."""

from relax_cse.support.errors import InputError as InputError
from relax_cse_launch.supervisor import BAD_INPUT as BAD_INPUT

DONE, DIFFERENT, INTERRUPTED = 0, 1, 130
