"""Writes the reference and the notebooks: `make reference`."""

from manual.generated import generated_files

if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
