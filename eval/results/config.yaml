version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
tasks:
- {task: chartqa.jsonl, name: charts, limit: 50, instruction: "Answer with as few words as possible. Give a number as digits, with no unit and no full stop.\nQuestion: {question}"}
- {task: vqav2.jsonl, name: photos, limit: 50}
- {task: words.jsonl, limit: 80, max_new_tokens: 16}
- {task: captions.jsonl, limit: 20, max_new_tokens: 32, instruction: "{question} Keep it very short."}
methods: [fastv, lookm, snapkv, h2o, window]
budgets: [0.5, 0.25]
longest_edge: 1024
