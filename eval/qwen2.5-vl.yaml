# Runs VisionZip's benchmarks on Qwen2.5-VL-7B, and prints the published scores under yours.
# It needs a GPU, and has not been run at full size.
# max_pixels, frames and doc_to_text match lmms-eval's own Qwen wrapper, which differs from our defaults.
version: 1
model: Qwen/Qwen2.5-VL-7B-Instruct
max_pixels: 1605632
frames: 32
doc_to_text: true
tasks:
  - {task: docvqa_val, name: DocVQA}
  - {task: ocrbench, name: OCRBench}
  - {task: mme, name: MME, metric: mme_perception_score+mme_cognition_score}
methods: [visionzip, dart, divprune]
budgets: [0.7, 0.5]
published:
  - {arm: unpruned, source: &own "VisionZip's authors", scores: {DocVQA: 95.1, OCRBench: 81.5, MME: 2316}}
  - {arm: visionzip keep=0.7, source: *own, scores: {DocVQA: 94.5, OCRBench: 80.9, MME: 2334}}
  - {arm: visionzip keep=0.5, source: *own, scores: {DocVQA: 93.8, OCRBench: 70.5, MME: 2209}}
