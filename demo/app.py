"""The demo as a Hugging Face Space runs it. Arguments are those of `vlmprune demo`."""

import os
import sys

from vlmprune.apps.cli import main

if __name__ == "__main__":
    host = ["--host", "0.0.0.0"] if "SPACE_ID" in os.environ else []  # a Space is reached through a proxy
    model = ["--model", os.environ["VLMPRUNE_MODEL"]] if "VLMPRUNE_MODEL" in os.environ else []
    sys.exit(main(["demo", *host, *model, *sys.argv[1:]]))
