# DivPrune (arXiv:2503.02175), keeping 128 of LLaVA-1.5's 576 image tokens.
version: 1
method: divprune
keep: 128
