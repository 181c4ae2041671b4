repos:
  - repo: local
    hooks:
      - {id: lint, name: make lint, entry: make lint, language: system, pass_filenames: false}
