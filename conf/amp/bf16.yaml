enabled: true
level: O1
dtype: bf16
dynamic_loss_scaling: null
init_scale: null
