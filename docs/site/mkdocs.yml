# For `make docs`. build.py gathers the pages, and writes build/mkdocs.yml, which adds their order.
site_name: eagerflow
docs_dir: pages
site_dir: site
theme:
  font: false # nothing is fetched from elsewhere
  features: [navigation.tabs, navigation.indexes, content.code.copy]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, md_in_html]
use_directory_urls: false # so that the links work from a folder too; only search needs a server
plugins: [search]
