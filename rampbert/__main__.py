import sys

from rampbert.cli import main

sys.exit(main())
