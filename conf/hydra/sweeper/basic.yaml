# Hydra's own sweeper, without its schema, under which `hydra.sweeper.params={...}` raises an error in OmegaConf.
_target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
max_batch_size: null
params: null
