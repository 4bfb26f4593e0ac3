# FastV shortens the prefill, and LOOK-M then keeps the cache at a fixed size while decoding.
version: 1
method: fastv+lookm
k: 3
keep: 0.5
budget: 0.2
