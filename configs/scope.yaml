# SCOPE (arXiv:2510.24214), keeping 128 of LLaVA-1.5's 576 image tokens.
version: 1
method: scope
keep: 128
