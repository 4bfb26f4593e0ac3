task: vlmprune_needle
class: !function vlmprune.evaluate.LocalTask
source: needle
seed: 0
