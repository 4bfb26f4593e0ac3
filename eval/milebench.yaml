# Runs Table 1 of LOOK-M (arXiv:2406.18139) on MileBench (arXiv:2404.18532), and prints the published scores
# under yours. It needs a GPU. Download and unpack FreedomIntelligence/MileBench, and pass its folder as --data.
# It has not been run at full size.
#
# Expect two differences from the paper. Our lookm counts text towards the budget, while its authors' code keeps
# all text in addition to the budget, so ours holds less on long texts. We also assume that the paper's needle
# column is the mean of both needle sets.
version: 1
model: liuhaotian/llava-v1.5-7b
dtype: float16
system_prompt: llava_llama_2  # This is LOOK-M's template. For a model other than LLaVA, pass --system-prompt "".
tasks: [milebench]
methods:
  - {method: h2o, label: H2O}
  - {method: snapkv, label: SnapKV}
  - {method: lookm, label: LOOK-M}  # By default, half of the budget is recent entries, and merging is pivotal.
budgets: [0.2]
options: {decode: grow}  # Only the prompt is compressed.
controls: [no_image]
published:
  - arm: unpruned
    source: &lookm "LOOK-M (arXiv:2406.18139), Table 1"
    scores: {T-1: 40.0, T-2: 46.0, T-3: 32.2, T-4: 37.8, S-1: 56.9, S-2: 33.3, S-3: 12.6, S-4: 23.4, S-5: 60.5, Needle: 4.7, Retrieval: 4.3}
  - arm: H2O budget=0.2
    source: *lookm
    scores: {T-1: 40.2, T-2: 46.0, T-3: 31.8, T-4: 38.5, S-1: 55.0, S-2: 33.8, S-3: 12.6, S-4: 22.8, S-5: 60.0, Needle: 1.4, Retrieval: 3.7}
  - arm: SnapKV budget=0.2
    source: *lookm
    scores: {T-1: 40.0, T-2: 46.0, T-3: 31.5, T-4: 40.6, S-1: 54.6, S-2: 33.5, S-3: 13.0, S-4: 21.9, S-5: 60.0, Needle: 1.4, Retrieval: 3.7}
  - arm: LOOK-M budget=0.2
    source: *lookm
    scores: {T-1: 40.3, T-2: 46.1, T-3: 32.5, T-4: 39.9, S-1: 57.0, S-2: 34.0, S-3: 12.8, S-4: 23.9, S-5: 60.5, Needle: 5.3, Retrieval: 3.8}
