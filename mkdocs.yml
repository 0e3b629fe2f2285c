# `make docs` builds the manual into site/. docs/_site/hooks.py generates the API reference.
site_name: mindspeed_mm
use_directory_urls: false # so that the site also opens from disk
strict: true

theme:
  name: readthedocs
  highlightjs: false # it would be loaded from the network
  navigation_depth: 2
extra_css: [_site/style.css, _site/pygments.css]
exclude_docs: |
  /_site/*.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks: [docs/_site/hooks.py]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: "#"

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [docs/_site/members.py]
            filters: ["!^_", "!^extra_repr$", "^__(call|contains|enter|exit|getitem|iter|len|next)__$"]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# An entry with a * stands for every page that matches it.
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - concepts.md
      - glossary.md
  - Write a model:
      - layouts.md
      - attention.md
      - block-masks.md
      - delta-net.md
      - blocks.md
      - diffusion-blocks.md
      - vae-blocks.md
      - experts.md
      - port-your-model.md
      - your-own-family.md
      - your-own-language-model.md
  - Port from MindSpeed-MM:
      - coming-from-mindspeed-mm.md
      - mindspeed-mm-names.md
      - ported-blocks.md
      - ported-embeddings.md
  - Pretrained models:
      - models.md
      - language-models.md
      - stock-models.md
      - stock-models-tried.md
      - families/*.md
  - Train:
      - training.md
      - your-own-loop.md
      - randomness.md
      - checkpoints.md
      - long-sequences.md
      - planner.md
      - adapters.md
      - fine-tuning.md
  - Generate and serve:
      - generation.md
      - serving.md
  - Test:
      - testing.md
      - ranks.md
      - device-ci.md
  - Run on hardware:
      - commands.md
      - kernels.md
      - accelerators.md
      - performance.md
  - Develop:
      - architecture.md
      - contributing*.md
  - Reference:
      - reference.md
      - reference/*.md
