"""`vlmprune serve`: an OpenAI-compatible server for one model under one plan.

A request passes through `app.py` (HTTP), `protocol.py` (its fields), `prepare.py` (its inputs), and then
`scheduler.py`, whose thread alone runs the model. `responses.py` writes the reply.
"""
