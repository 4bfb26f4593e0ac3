version: 1
model: ibm-granite/granite-docling-258M
tasks:
- {task: pages.pdf, name: pages, prompt: Convert this page to docling., metric: transcript, max_new_tokens: 200, dpi: 150}
methods:
- auto
- {method: novel, keep: auto}
- novel
- {method: kivi, bits: [4, 3]}
- {method: kivi, read: 0.25}
- focus
controls: []
dtype: bfloat16
