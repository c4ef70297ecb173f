# amp.init_scale sets the scale.
enabled: true
level: O1
dtype: fp16
dynamic_loss_scaling: false
