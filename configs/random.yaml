# The control for fastv.yaml: as many tokens at the same layer, chosen at random.
version: 1
method: random
k: 3
keep: 0.5
seed: 0
