# Photos, text, charts, documents and diagrams, for every method. Needs a Hugging Face login.
version: 1
tasks: [pope, gqa, textvqa_val, chartqa, docvqa_val, scienceqa_img, ai2d]
methods: [fastv, lookm, snapkv, h2o, window]
budgets: [0.5, 0.25]
