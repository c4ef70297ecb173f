"""The files of `progress.log`: logged.jsonl, and the images in media/."""
