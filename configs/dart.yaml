# DART (arXiv:2502.11494): its authors' "128" on LLaVA-1.5, which keeps 4 pivots more, after two whole layers.
version: 1
method: dart
k: 2
keep: 132
