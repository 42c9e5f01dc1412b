import sys

from relax_cse_launch.main import main

sys.exit(main())
