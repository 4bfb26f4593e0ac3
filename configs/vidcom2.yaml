# VidCom2 (arXiv:2505.14454), at a quarter of a video's tokens.
version: 1
method: vidcom2
keep: 0.25
