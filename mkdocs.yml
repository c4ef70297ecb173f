site_name: amp-launcher
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another host.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - start/tutorial.md
      - start/promise.md
      - start/migrating.md
      - start/lightning.md
  - Guides:
      - guides/recipes.md
      - guides/built-in-recipes.md
      - guides/data.md
      - guides/streams.md
      - guides/models.md
      - guides/optimizers.md
      - guides/callbacks.md
      - guides/state.md
      - guides/batch-loss.md
      - guides/own-code.md
      - guides/config.md
      - guides/hydra.md
      - guides/precision.md
      - guides/overflows.md
      - guides/faults.md
      - guides/clusters.md
      - guides/object-stores.md
      - guides/sweeps.md
      - guides/speed.md
      - guides/cuda-graphs.md
      - guides/large-models.md
      - guides/reports.md
      - guides/evaluate.md
      - guides/compare.md
      - guides/testing.md
      - guides/simulated-gpus.md
  - Reference:
      - reference/keys.md
      - reference/refusals.md
      - reference/commands.md
      - reference/api.md
      - reference/built-in.md
      - formats/run-folder.md
      - formats/checkpoint-format.md
  - Project:
      - project/development.md
      - project/architecture.md
      - project/benchmarks.md
