"""Reading Determined's experiment configs."""
