# KIVI-2 (arXiv:2402.02750) stores cache entries in two bits, in groups of 32.
# The paper also quantises the entries of text, which this method does not.
version: 1
method: kivi
bits: 2
