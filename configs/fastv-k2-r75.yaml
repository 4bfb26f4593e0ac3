# FastV in the paper's terms: K=2, R=75%.
version: 1
method: fastv
k: 2
r: 0.75
