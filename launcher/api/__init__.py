"""All that a user subclasses or is handed: `Recipe`, `Phase`, `Callback`, `Progress` and `StepResult`."""
