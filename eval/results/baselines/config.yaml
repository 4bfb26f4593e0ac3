version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
tasks:
- {task: ../receipts.jsonl, name: receipts, limit: 20, max_new_tokens: 16}
- {task: ../chartqa.jsonl, name: charts, limit: 20, max_new_tokens: 8, instruction: "Answer with as few words as possible. Give a number as digits, with no unit and no full stop.\nQuestion: {question}"}
- {task: ../vqav2.jsonl, name: photos, limit: 20, max_new_tokens: 8}
methods:
- {method: sparsevlm, variant: [v1, v2]}
- visionzip
- dart
- vispruner
- vidcom2
- novel
- fastv
- {method: mixkv, budget: 0.2}
- {method: snapkv, budget: 0.2}
tokens: [128]
longest_edge: 1024
dtype: bfloat16
