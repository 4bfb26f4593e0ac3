# The plan for these weights: vlmprune.prune(model, config=FOLDER_OR_HUB_ID) applies it.
version: 1
method: tome+fastv+lookm
tome.patches: 0.7
fastv.k: 1
fastv.keep: 0.25
fastv.positions: original
fastv.query: last
lookm.budget: 0.2
lookm.decode: bounded
lookm.schedule: flat
lookm.recent: 0.5
lookm.merge: pivotal
