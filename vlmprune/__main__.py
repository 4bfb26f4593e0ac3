import sys

from vlmprune.apps.cli import main

sys.exit(main())
