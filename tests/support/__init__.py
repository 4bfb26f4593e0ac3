import sys

from support.paths import ROOT

sys.path.append(str(ROOT))  # Some tests import `benchmarks`, which is not installed with the package.
