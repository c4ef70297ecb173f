# Keys and their defaults are in the typed schema, launcher/config/schema.py; `--cfg job` prints them.
# The groups are null here, so that a recipe's own YAML can choose. If nothing chooses, the recipe is
# mnist, the optimizer is adamw, the scheduler is constant, and amp, the logger and prune are none.
defaults:
  - recipe: null
  - optimizer: null
  - scheduler: null
  - amp: null
  - logger: null
  - prune: null
  - _self_
  - override hydra/launcher: slots
