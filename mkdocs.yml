site_name: tta_methods
site_description: Continual test-time adaptation of vision models
exclude_docs: "*.py"
not_in_nav: photo-credits.md

theme:
  name: readthedocs
  highlightjs: false  # the pages load nothing from other hosts

extra_css: [site.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            docstring_options: {warn_missing_types: false}

markdown_extensions:
  - toc:
      permalink: true

validation:
  anchors: warn
  omitted_files: warn

nav:
  - index.md
  - Guides:
      - adapt-your-model.md
      - reproduce-the-papers.md
      - write-a-paper.md
  - Methods:
      - choosing-a-method.md
      - methods.md
      - source-statistics.md
      - segmentation.md
      - clip.md
  - Deployment:
      - checking.md
      - own-model.md
      - deployment.md
      - serving.md
      - library.md
      - models.md
  - Benchmarks:
      - notebook.md
      - configs.md
      - data.md
      - sweeps.md
      - results.md
      - other-harnesses.md
  - Figures:
      - measurements.md
      - performance.md
  - Reference:
      - settings.md
      - api.md
      - extending.md
