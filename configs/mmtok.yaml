# MMTok (arXiv:2508.18264), at 128 of LLaVA-1.5's 576 tokens.
version: 1
method: mmtok
keep: 128
