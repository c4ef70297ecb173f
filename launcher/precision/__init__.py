"""Loss scale, op lists, levels and fp16 on a CPU. Nothing here depends on ranks."""
