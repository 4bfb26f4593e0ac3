# Compares four token methods on LLaVA-1.5-7B at 192, 128 and 64 image tokens, and prints the published
# scores under yours. Two published runs of VisionZip differ by up to 1.7 points, so expect no closer match.
# It needs a GPU, a Hugging Face login, and an API key for MMBench's judge model.
# It has not been run at full size.
# system_prompt and doc_to_text match lmms-eval's own LLaVA wrapper, which differs from our defaults.
version: 1
model: liuhaotian/llava-v1.5-7b
dtype: float16
system_prompt: vicuna
doc_to_text: true
tasks:
  - {task: gqa, name: GQA}
  - {task: mmbench_en_dev, name: MMBench, metric: gpt_eval_score}
  - {task: mme, name: MME, metric: mme_perception_score+mme_cognition_score}
  - {task: pope, name: POPE, metric: pope_f1_score}
  - {task: textvqa_val, name: TextVQA, settings: {ocr: true}}  # LLaVA's own prompt includes the OCR text.
methods:
  - {method: sparsevlm, label: SparseVLM 192, first: 309, second: 204, keep: 113, positions: compact}
  - {method: sparsevlm, label: SparseVLM 128, first: 312, second: 117, keep: 39, positions: compact}
  - {method: sparsevlm, label: SparseVLM 64, first: 82, second: 32, keep: 18, positions: compact}
  - {method: visionzip, label: VisionZip, keep: [192, 128, 64], positions: compact}
  - {method: vispruner, label: VisPruner, keep: [192, 128, 64], positions: compact}
  - {method: dart, label: DART, keep: [196, 132, 68]}  # Its authors' code keeps 4 more tokens than requested.
controls: [no_image]
published:
  - arm: unpruned
    source: &restore "RESTORE (ICML 2026), Table 1, which reran each official release"
    scores: {GQA: 61.9, MMBench: 64.6, MME: 1862, POPE: 85.9, TextVQA: 58.2}
  - arm: SparseVLM 192
    source: *restore
    scores: {GQA: 59.5, MMBench: 64.2, MME: 1782, POPE: 85.4, TextVQA: 57.7}
  - arm: SparseVLM 128
    source: *restore
    scores: {GQA: 58.4, MMBench: 64.4, MME: 1761, POPE: 85.0, TextVQA: 56.6}
  - arm: SparseVLM 64
    source: *restore
    scores: {GQA: 53.8, MMBench: 60.2, MME: 1591, POPE: 77.5, TextVQA: 53.5}
  - arm: VisionZip keep=192
    source: *restore
    scores: {GQA: 59.2, MMBench: 62.5, MME: 1749, POPE: 85.2, TextVQA: 55.8}
  - arm: VisionZip keep=128
    source: *restore
    scores: {GQA: 58.5, MMBench: 61.4, MME: 1705, POPE: 83.2, TextVQA: 55.6}
  - arm: VisionZip keep=64
    source: *restore
    scores: {GQA: 56.0, MMBench: 60.5, MME: 1690, POPE: 78.2, TextVQA: 53.8}
  - arm: VisPruner keep=192
    source: *restore
    scores: {GQA: 59.4, MMBench: 62.5, MME: 1784, POPE: 86.0, TextVQA: 57.7}
  - arm: VisPruner keep=128
    source: *restore
    scores: {GQA: 58.1, MMBench: 61.9, MME: 1778, POPE: 84.5, TextVQA: 56.9}
  - arm: VisPruner keep=64
    source: *restore
    scores: {GQA: 55.8, MMBench: 60.0, MME: 1670, POPE: 80.5, TextVQA: 55.6}
  - arm: DART keep=196
    source: &holov "HoloV (arXiv:2510.02912), Table 1"
    scores: {GQA: 58.9, MMBench: 63.6, MME: 1856, POPE: 82.8, TextVQA: 57.4}
  - arm: DART keep=132
    source: *holov
    scores: {GQA: 57.9, MMBench: 63.2, MME: 1845, POPE: 80.1, TextVQA: 56.4}
  - arm: DART keep=68
    source: *holov
    scores: {GQA: 55.9, MMBench: 60.6, MME: 1765, POPE: 73.9, TextVQA: 54.4}
