task: vlmprune_dense_text
class: !function vlmprune.evaluate.LocalTask
source: dense_text
seed: 0
