version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
tasks:
- {task: scans, seed: 2, limit: 15, max_new_tokens: 14}
- {task: ../chartqa-from-51.jsonl, name: charts, limit: 10, instruction: "Answer with as few words as possible. Give a number as digits, with no unit and no full stop.\nQuestion: {question}"}
- {task: ../vqav2-reversed.jsonl, name: photos, limit: 10}
methods: [auto, novel, focus]
controls: [resize]
longest_edge: 2048
dtype: bfloat16
