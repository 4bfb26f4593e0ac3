# MMTok (arXiv:2508.18264), keeping 128 of LLaVA-1.5's 576 image tokens.
version: 1
method: mmtok
keep: 128
