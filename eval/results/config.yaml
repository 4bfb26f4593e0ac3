version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
tasks:
- {task: receipts.jsonl, name: receipts, limit: 30, max_new_tokens: 16}
- {task: chartqa.jsonl, name: charts, limit: 30, max_new_tokens: 8, instruction: "Answer with as few words as possible. Give a number as digits, with no unit and no full stop.\nQuestion: {question}"}
- {task: vqav2.jsonl, name: photos, limit: 30, max_new_tokens: 8}
methods:
- {method: auto, effort: [0.5, 0.4]}
- {method: ink, resolution: auto}
- {method: novel, keep: auto}
- {method: novel, keep: [0.5, 0.25]}
- divprune
- {method: focus, budget: [0.2, 0.1]}
- method: focus
  label: focus, measured, budget=0.1
  budget: 0.1
  layer_shares: 6 4 9 2 5 10 3 31 42 9 3 3 4 4 37 47 4 80 67 8 66 67 30 100 34 3 10 4 34 13
  head_weights: 22 20 17; 3 15 6; 13 17 8; 0 14 10; 10 6 11; 12 17 9; 13 12 11; 16 16 10; 13 11 13; 7 11 10; 9 3 6; 6 8 9; 12 9 6; 5 7 10; 14 13 11; 11 12 17; 6 12 11; 46 10 13; 21 10 2; 12 29 3; 14 62 24; 82 93 96; 66 100 79; 40 45 34; 27 35 41; 39 9 10; 34 25 8; 21 12 5; 26 12 10; 19 12 15
- kivi
controls: [resize]
longest_edge: 1024
dtype: bfloat16
