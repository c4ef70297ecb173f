_target_: hydra_plugins.amp_launcher_slots.SlotLauncher
# The maximum number of jobs that run at once. With null, as many as the GPUs or cores have room for.
max_jobs: null
# Whether a failed job stops the others.
fail_fast: false
