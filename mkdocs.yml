site_name: slrfast
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: "*.py"

theme:
  name: readthedocs
  highlightjs: false
extra_css: [manual.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Contents: index.md
  - installing.md
  - tutorial.md
  - Guides:
      - guides/trend-map.md
      - guides/betas.md
      - guides/daily-states.md
      - guides/monitoring.md
      - guides/calibration.md
      - guides/screening.md
      - guides/clusters.md
      - standard-errors.md
  - Reference:
      - api.md
      - interface.md
      - data.md
      - files.md
      - growing.md
      - many-fits.md
      - labels.md
      - windows.md
      - checks.md
      - groups.md
      - inverse.md
      - transformations.md
      - plots.md
      - states.md
      - saved-states.md
      - command.md
      - integrations.md
      - spark.md
  - Internals:
      - method.md
      - performance.md
      - architecture.md
      - development.md
