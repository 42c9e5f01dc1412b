import sys

from relax_cse.cli.main import main

sys.exit(main())
