version: 1
model: ./../model
tasks:
- {task: ../mine.jsonl, max_new_tokens: 4}
methods: [fastv, scope, ink, tome+mmtok+focus]
budgets: []
tokens: []
controls: [random, resize, no_image]
options: {k: 1}
longest_edge: 64
frames: 8
dtype: auto
