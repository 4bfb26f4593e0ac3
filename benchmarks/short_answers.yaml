# The accuracy table of docs/results.md. The three question files are not distributed: put your own beside this file.
version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
tasks:
  - {task: receipts/questions.jsonl, name: receipts, max_new_tokens: 16}
  - task: chartqa/questions.jsonl
    name: charts
    max_new_tokens: 8
    instruction: "Answer with as few words as possible. Give a number as digits, with no unit and no full stop.\nQuestion: {question}"
  - {task: vqav2/questions.jsonl, name: photos, max_new_tokens: 8}
methods: [auto, {method: novel, keep: auto}, fastv, kivi, focus]
controls: [resize]
longest_edge: 1024
dtype: bfloat16
limit: 20
