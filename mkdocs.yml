site_name: jax_headgate
site_description: Switch attention heads off in any JAX model, and sweep them exactly and fast.
# Links then name files, so the built pages can be read from disk, with no server.
use_directory_urls: false
exclude_docs: fence_examples.py

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - tutorial-pretrained.md
      - tutorial-own-model.md
  - Finding what matters:
      - analyses.md
      - circuits.md
      - parts.md
      - edges.md
      - neurons.md
  - Reading and changing a model:
      - reading.md
      - steering.md
      - generation.md
      - pruning.md
  - Your own JAX model:
      - any-model.md
      - any-model-parts.md
      - training-loop.md
  - Inputs and results:
      - prompts.md
      - images-and-speech.md
      - results.md
      - report.md
      - scale.md
      - migrating.md
  - Reference:
      - models.md
      - what-works.md
      - speed.md
      - api.md
      - compatibility.md
      - architecture.md
      - contributing.md

theme:
  name: material
  # Otherwise each page fetches its fonts from Google.
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # A heading gets the anchor that GitHub gives it, so one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            show_bases: false
            show_labels: false
            show_symbol_type_heading: true
            separate_signature: true
            show_attribute_values: false
            merge_init_into_class: true
            line_length: 80
            inherited_members: true
            members_order: source
            group_by_category: false
            # The methods that begin with `tree_` are JAX's protocol for pytrees.
            filters: ["!^_", "!^tree_", "^__call__$"]
            docstring_section_style: list
            docstring_options:
              # A Returns section is one paragraph, and one entry of Args may describe several arguments.
              returns_multiple_items: false
              warn_unknown_params: false
              warn_missing_types: false
