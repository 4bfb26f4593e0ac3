task: vlmprune_needle
class: !function vlmprune.evaluate.LocalTask
source: needle  # or a file of questions, whose path starts from this folder
seed: 0  # only a generated task uses this
