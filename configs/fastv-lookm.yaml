# Both stages: a shorter prefill, and a cache that stays bounded while decoding.
version: 1
method: fastv+lookm
k: 3
keep: 0.5
budget: 0.2
