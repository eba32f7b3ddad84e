site_name: hatvee
site_description: Lie theory for state estimation, in Python

nav:
  - Start: index.md
  - Guide: guide.md
  - Functions and groups:
      - Writing functions: functions.md
      - Exporting C: export.md
      - Rotations in any dimension: rotations.md
      - Your own group: own-group.md
  - Solving:
      - Least squares: problems.md
      - Bounds and constraints: constraints.md
      - Many problems at once: parts.md
      - Online estimation: online.md
      - Pose graphs: pose-graphs.md
      - The command: command.md
  - Uncertainty and motion:
      - Uncertainty: uncertainty.md
      - Filters: filters.md
      - Integration and splines: motion.md
      - Trajectories: trajectories.md
      - IMUs: imu.md
  - With tensors:
      - PyTorch, JAX and SciPy: ecosystem.md
      - Training in PyTorch: training.md
      - Gradients through a solve: gradients.md
  - Look-up:
      - Operations: operations.md
      - Conventions: conventions.md
      - From other libraries: other-libraries.md
      - Trajectory and IMU files: files.md
      - Graph files: graph-files.md
      - Storing results: storage.md
      - Platforms: platforms.md
      - Accuracy: accuracy.md
      - Speed: speed.md
      - Limits and rivals: limits.md
      - Reference: reference.md
  - Inside:
      - Architecture: architecture.md
      - How a solve descends and stops: solver.md
      - The sparse solver: sparse.md

exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [docs/maths.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/doctests.py]
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
            show_source: false
