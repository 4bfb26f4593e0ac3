version: 1
model: HuggingFaceTB/SmolVLM-500M-Instruct
tasks:
- {task: scans, seed: 1, limit: 21, max_new_tokens: 14}
- {task: ../chartqa-from-51.jsonl, name: charts, limit: 14, instruction: "Answer with as few words as possible. Give a number as digits, with no unit and no full stop.\nQuestion: {question}"}
- {task: ../vqav2-reversed.jsonl, name: photos, limit: 12}
methods: [auto, tome, novel, scope, mmtok, focus, snapkv]
controls: [resize]
longest_edge: 1024
dtype: bfloat16
