# KIVI-2 (arXiv:2402.02750): two bits, in groups of 32. The paper packs text too.
version: 1
method: kivi
bits: 2
