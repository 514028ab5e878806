# The API reference. `make docs` builds it into build/docs.
site_name: coffea_abcdnn
docs_dir: docs/api
site_dir: build/docs
use_directory_urls: false  # so that it opens from the disk
strict: true
theme: {name: readthedocs, highlightjs: false}
nav: [index.md, fit.md, plots.md, hemispheres.md, methods.md]
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: public
            inherited_members: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
