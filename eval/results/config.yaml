version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
tasks:
- {task: scans, limit: 48, max_new_tokens: 14}
- {task: chartqa.jsonl, name: charts, limit: 50, instruction: "Answer with as few words as possible. Give a number as digits, with no unit and no full stop.\nQuestion: {question}"}
- {task: vqav2.jsonl, name: photos, limit: 50}
methods: [auto, {method: ink, blank: 0.25}, novel, divprune, cdpruner, pyramiddrop, feather, {method: fastv, keep: 0.444}, random, focus, snapkv, lookm]
controls: [resize]
longest_edge: 1024
