site_name: vlmprune
site_description: Faster vision-language models, with the cost in accuracy measured
site_dir: build/site
use_directory_urls: false # so that the built pages also work when opened as files
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Quick tour: index.md
  - Guides:
      - guides/documents.md
      - guides/speed.md
      - guides/choose-a-plan.md
      - guides/compare.md
      - guides/serve.md
      - guides/vllm.md
      - guides/write-a-method.md
      - guides/train.md
  - concepts.md
  - results.md
  - Reference:
      - reference/api.md
      - reference/methods.md
      - reference/commands.md
      - reference/models.md
      - reference/files.md

theme:
  name: material
  font: false # web fonts would be fetched from a third party
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [style.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [docs/generate.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [vlmprune]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: ["docs/generate.py:RuntimeDocstrings"]
            docstring_section_style: list
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
