task: vlmprune_scans
class: !function vlmprune.evaluate.LocalTask
source: scans
seed: 0
