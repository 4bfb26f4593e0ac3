# A baseline for fastv.yaml, which drops as many tokens at the same layer, but chooses them at random.
version: 1
method: random
k: 3
keep: 0.5
seed: 0
