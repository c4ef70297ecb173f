"""From the command line and YAML files to one config. All that touches Hydra is here."""
