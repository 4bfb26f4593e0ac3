# FEATHER (arXiv:2412.13180) prunes twice. The first cut keeps 30% of the image tokens and an even grid.
# The second keeps 9% of those.
version: 1
method: feather
