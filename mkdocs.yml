site_name: shardwise
site_description: Very large arrays in sharded Zarr v3
site_dir: build/site
use_directory_urls: false # So that the pages also open from a folder.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions: [md_in_html, pymdownx.highlight, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - microscopy.md
      - careamics.md
      - facility.md
      - earth-science.md
      - growing.md
  - Managing data:
      - converting.md
      - resharding.md
      - layout.md
      - viewing.md
      - archives.md
      - storage.md
      - integrations.md
  - Reference:
      - arrays.md
      - sources.md
      - tiles.md
      - stats-reference.md
      - growing-reference.md
      - guarantees.md
      - api.md
      - reference.md
  - Development:
      - architecture.md
      - performance.md
      - stats-format.md
      - reshard-format.md
