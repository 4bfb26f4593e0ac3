# CDPruner (arXiv:2506.10967), keeping 128 of LLaVA-1.5's 576 image tokens.
version: 1
method: cdpruner
keep: 128
