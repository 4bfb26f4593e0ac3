# DART (arXiv:2502.11494) in the setting that its authors call "128" on LLaVA-1.5.
# Their code keeps 4 pivot tokens in addition to those 128, and drops the rest after two layers.
version: 1
method: dart
k: 2
keep: 132
