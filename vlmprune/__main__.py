import sys

from vlmprune.cli import main

sys.exit(main())
