# Photos, text, charts, documents and diagrams, for the main methods. Needs a Hugging Face login.
version: 1
tasks: [pope, gqa, textvqa_val, chartqa, docvqa_val, scienceqa_img, ai2d]
methods: [auto, tome, novel, divprune, scope, mmtok, cdpruner, pyramiddrop, feather, fastv, focus, lookm, snapkv, h2o, window]
budgets: [0.5, 0.25]
