task: vlmprune_scans
class: !function vlmprune.evaluate.LocalTask
source: scans  # or a file of questions, whose path starts from this folder
seed: 0  # only a generated task uses this
