# Compares the main methods on photos, text, charts, documents and diagrams. Choose the model with --model.
# It needs a Hugging Face login, and has not been run at full size.
version: 1
tasks: [pope, gqa, textvqa_val, chartqa, docvqa_val, scienceqa_img, ai2d]
methods: [auto, tome, novel, divprune, scope, mmtok, cdpruner, pyramiddrop, feather, fastv, focus, lookm, snapkv, h2o, window]
budgets: [0.5, 0.25]
