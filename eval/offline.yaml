# The generated tasks, which need no data set.
version: 1
tasks: [needle, dense_text, scans]
methods: [auto, novel, fastv, focus, snapkv]
budgets: [0.5, 0.25]
limit: 50
longest_edge: 1024
