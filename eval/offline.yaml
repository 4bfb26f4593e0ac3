# Compares five methods on the generated tasks, which need no data set to be downloaded.
version: 1
tasks: [needle, dense_text, scans]
methods: [auto, novel, fastv, focus, snapkv]
budgets: [0.5, 0.25]
limit: 50
longest_edge: 1024
