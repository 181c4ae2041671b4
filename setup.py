"""Ships the top-level configs/ inside the package. All metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["solo", "solo.*"]), "solo.configs"],
    package_dir={"solo.configs": "configs"},
    include_package_data=False,
)
