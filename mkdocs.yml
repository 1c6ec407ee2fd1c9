site_name: genobeam
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - README.md
  - Tutorials:
      - tutorials/bigwigs.md
      - tutorials/peaks.md
      - tutorials/reporter.md
      - tutorials/variants.md
      - tutorials/language-model.md
  - How-to guides:
      - how-to/training.md
      - how-to/alphagenome.md
      - how-to/variants-and-models.md
      - how-to/existing-datasets.md
      - how-to/beam.md
      - how-to/scheduled.md
      - how-to/clusters.md
  - Reference:
      - reference/glossary.md
      - reference/options.md
      - reference/python.md
      - reference/inputs.md
      - reference/windows.md
      - reference/splits.md
      - reference/near-copies.md
      - reference/targets.md
      - reference/report.md
      - reference/format.md
  - Explanation: [explanation/guarantees.md, explanation/performance.md, architecture.md]
