import sys

from treeattn.cli import main

sys.exit(main())
