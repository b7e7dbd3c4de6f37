# For `make docs`. build.py gathers the pages, and writes build/mkdocs.yml, which adds their order.
site_name: eagerflow
docs_dir: pages
site_dir: site
theme:
  font: false # nothing is fetched from elsewhere
  features: [navigation.tabs, navigation.indexes, content.code.copy]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, md_in_html]
plugins:
  - search
  - offline # so that it works from a folder, without a server
