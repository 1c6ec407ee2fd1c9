"""Packaging. `pipeline/`, `transforms/` and `configs/` install inside `genobeam`."""

import re
from pathlib import Path

from setuptools import setup

HERE = Path(__file__).parent
MOUNTED = ("pipeline", "transforms", "configs")


def packages() -> list[str]:
    names = set()
    for folder in ("genobeam", *MOUNTED):
        for init in (HERE / folder).rglob("__init__.py"):
            name = ".".join(init.parent.relative_to(HERE).parts)
            names.add(name if folder == "genobeam" else f"genobeam.{name}")
    return sorted(names)


def light_requirements() -> list[str]:
    lines = (HERE / "requirements-light.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


setup(
    name="genobeam",
    version=re.findall(r'"(.+)"', (HERE / "genobeam/version.py").read_text())[-1],
    description="Turn a genome into validated TFRecord training data, on Apache Beam",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=packages(),
    package_dir={f"genobeam.{folder}": folder for folder in MOUNTED},
    package_data={
        "genobeam": ["py.typed"],
        "genobeam.configs": ["*.yaml"],
        "genobeam.report": ["templates/*"],
    },
    entry_points={"console_scripts": ["genobeam = genobeam.__main__:start"]},
    install_requires=[
        "apache-beam>=2.69,<3",
        "tensorflow>=2.20,<3",
        "numba>=0.61,<1",
        "pyarrow>=17",
        "ml-dtypes!=0.7.0",  # that release adds a second to every import of TensorFlow
        *light_requirements(),
    ],
    extras_require={
        "aws": ["s3fs>=2025.3.2"],
        "dask": ["dask-jobqueue>=0.9,<1", "distributed>=2025.1"],
        "gcp": ["apache-beam[gcp]>=2.75", "gcsfs>=2025.3.2"],  # the first with Dataflow's client
        "reads": ["pysam>=0.22,<1"],
        "torch": ["torch>=2.5", "torchdata>=0.11"],
        "vcf": ["pysam>=0.22,<1"],
        "zarr": ["zarr>=3.1.3,<4"],
        "test": [
            "grain",
            "hypothesis",
            "ipykernel",
            "pandas",
            "polars",
            "psutil",
            "pyBigWig",
            "pysam",
            "pytest",
            "pytest-xdist",
            "zarr",
        ],
        "benchmarks": ["mappy", "psutil", "tfrecord"],
        "lint": ["build", "import-linter", "mkdocs>=1.6,<2", "mypy", "ruff", "types-PyYAML"],
    },
)
