# Runs FastV's benchmarks (arXiv:2403.06764) on LLaVA-1.5-7B, and prints the published scores under yours.
# It needs a GPU, a Hugging Face login, and Java to score the captions. It has not been run at full size.
# system_prompt and doc_to_text match lmms-eval's own LLaVA wrapper, which differs from our defaults.
version: 1
model: liuhaotian/llava-v1.5-7b
dtype: float16
system_prompt: vicuna
doc_to_text: true
tasks:
  - {task: nocaps_val, name: Nocaps, metric: nocaps_CIDEr}
  - {task: flickr30k_test, name: Flickr30K, metric: flickr_CIDEr}
  - {task: gqa, name: GQA}
  - {task: seedbench, name: SEED, metric: seed_all}  # We assume that the published score covers images and videos.
  - {task: mmmu_val, name: MMMU}
  - {task: mme, name: MME perception, metric: mme_perception_score}
  - {task: mme, name: MME cognition, metric: mme_cognition_score}
methods:
  - {method: fastv, k: 3}
  - {method: fastv, k: 2}
budgets: [0.5, 0.25]
published:
  - arm: unpruned
    source: &fastv "the README of FastV's repository, pkunlp-icler/FastV"
    scores: {Nocaps: 105.5, Flickr30K: 74.9, GQA: 62.0, SEED: 60.5, MMMU: 35.3, MME perception: 1510.8, MME cognition: 348.2}
  - arm: fastv(k=3) keep=0.5
    source: *fastv
    scores: {Nocaps: 105.5, Flickr30K: 74.7, GQA: 60.4, SEED: 59.9, MMMU: 35.2, MME perception: 1511.7, MME cognition: 349.3}
