# FEATHER (arXiv:2412.13180): 30% and a grid pass the first cut, and 9% of those the second.
version: 1
method: feather
