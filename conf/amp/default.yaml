enabled: true
level: O1
dtype: fp16
dynamic_loss_scaling: null
