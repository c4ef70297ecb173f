# Keys and their defaults are in the typed schema, launcher/config/schema.py; `--cfg job` prints them.
# The groups are open here, so that a recipe's own YAML can choose. Left open to the end, the recipe is
# mnist, the optimizer adamw, the scheduler constant, and amp and the logger none.
defaults:
  - recipe: null
  - optimizer: null
  - scheduler: null
  - amp: null
  - logger: null
  - _self_
  - override hydra/launcher: slots
