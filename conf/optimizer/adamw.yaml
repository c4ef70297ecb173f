_target_: torch.optim.AdamW
lr: 0.001
