# VisionZip (arXiv:2412.04467), as its authors run it on LLaVA-1.5: 108 dominant and 20 contextual tokens.
version: 1
method: visionzip
keep: 128
positions: compact
