# FastV in the paper's terms: K=2, R=50%.
version: 1
method: fastv
k: 2
r: 0.5
