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
- divprune
- scope
- mmtok
- cdpruner
- fastv
- pyramiddrop
- feather
- {method: tome, patches: 0.7}
- {method: mixkv, budget: 0.2}
- {method: snapkv, budget: 0.2}
- {method: lookm, budget: 0.2}
- {method: h2o, budget: 0.2}
- {method: window, budget: 0.2}
tokens: [128]
longest_edge: 1024
dtype: float32
