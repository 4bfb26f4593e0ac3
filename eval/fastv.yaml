# FastV's benchmarks (arXiv:2403.06764) on LLaVA-1.5-7B. Needs a GPU, a Hugging Face login and Java.
version: 1
model: llava-hf/llava-1.5-7b-hf
dtype: float16
system_prompt: vicuna
doc_to_text: true
tasks:
  - gqa
  - mme:mme_perception_score
  - mmmu_val
  - seedbench:seed_image
  - nocaps_val:nocaps_CIDEr
  - flickr30k_test:flickr_CIDEr
methods:
  - {method: fastv, k: 3}
  - {method: fastv, k: 2}
budgets: [0.5, 0.25]
