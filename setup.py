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
    entry_points={"console_scripts": ["genobeam = genobeam.pipeline.cli.main:run"]},
    install_requires=[
        "apache-beam>=2.69,<3",
        "charset-normalizer>=3.4,<4",
        "filelock>=4,<5",
        "cloudpickle>=3,<4",
        "fsspec>=2025.3.2",
        "google-crc32c>=1.7,<2",
        "h5py>=3.11,<4",
        "indexed-gzip>=1.8,<2",
        "isal>=1.7,<2",
        "jinja2>=3.1,<4",
        "leather>=0.4,<0.5",
        "markupsafe>=2.1",
        "numpy>=2.1,<3",
        "packaging>=23",
        "platformdirs>=4,<5",
        "pybigtools>=0.3,<0.4",
        "pydantic>=2.9,<3",
        "pyfaidx>=0.9,<0.10",
        "pyyaml>=6,<7",
        "rich>=13,<16",
        "tensorflow>=2.20,<3",
        "xopen>=2.1,<3",
        "xxhash>=3.4,<5",
        "zlib-ng>=0.5,<2",
    ],
    extras_require={
        "aws": ["s3fs>=2025.3.2"],
        "dask": ["dask-jobqueue>=0.9,<1", "distributed>=2025.1"],
        "gcp": ["apache-beam[gcp]", "gcsfs>=2025.3.2"],
        "torch": ["torch>=2.4"],
        "vcf": ["pysam>=0.22,<1"],
        "zarr": ["zarr>=3.1,<4"],
        "test": [
            "hypothesis",
            "pandas",
            "psutil",
            "pyBigWig",
            "pysam",
            "pytest",
            "pytest-xdist",
            "zarr",
        ],
        "benchmarks": ["psutil", "tfrecord"],
        "lint": ["build", "import-linter", "mypy", "ruff", "types-PyYAML"],
    },
)
