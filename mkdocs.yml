# The manual as a site: `make docs`. It loads nothing from the network, and needs no server.
site_name: solo
site_description: Self-supervised learning for images
strict: true
hooks: [scripts/manual/hooks.py]
exclude_docs: |
  /notebooks/*
  !/notebooks/*.ipynb

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [assets/site.css]
extra:
  generator: false
  polyfills: [assets/iframe-worker/search.js]

plugins:
  - search  # writes the index that search.js reads
  - offline

markdown_extensions:
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 4
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub's

nav:
  - Start:
      - index.md
      - install.md
      - tutorial.md
      - research.md
      - from-solo-learn.md
  - Guides:
      - Pretraining: [adapt.md, pretraining.md, fast.md, config.md, augmentation.md, optimizers.md]
      - Data: [data.md, masks.md, boxes.md, images.md, buckets.md, curation.md]
      - Models: [models.md, weights.md]
      - Evaluating: [evaluation.md, linear.md, ranking.md, diagnosing.md]
      - Using a model: [finetuning.md, anomaly.md, predicting.md, embedding.md, exporting.md]
      - Runs: [resuming.md, forking.md, sweeps.md, logging.md, outputs.md]
      - Hardware: [distributed.md, memory.md, performance.md]
      - Your own code: [python.md, adding-a-method.md]
  - Reference:
      - reference/commands.md
      - reference/keys.md
      - reference/python.md
      - reference/methods.md
      - reference/collections.md
      - reference/formats.md
      - reference/results.md
      - reference/architecture.md
      - Changelog: repository/CHANGELOG.md
      - Contributing: repository/CONTRIBUTING.md
