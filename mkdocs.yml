site_name: mmops
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
hooks: [docs/tables.py]
nav:
  - index.md
  - ops.md
  - pyramids.md
  - point-clouds.md
  - migration.md
  - openmmlab.md
  - adapters.md
  - data-parallel.md
  - layouts.md
  - compile-and-export.md
  - onnx.md
  - cpu.md
  - cuda.md
  - mlu.md
  - platforms.md
  - benchmarks.md
  - architecture.md
  - adding-an-op.md
  - adding-a-backend.md
  - testing.md
  - api.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_source: false
            show_root_heading: true
            merge_init_into_class: true
validation:
  omitted_files: warn
  anchors: warn
