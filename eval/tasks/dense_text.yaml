task: vlmprune_dense_text
class: !function vlmprune.evaluate.LocalTask
source: dense_text  # or a file of questions, whose path starts from this folder
seed: 0  # only a generated task uses this
