"""The built-in recipes, installed as `launcher.recipes`."""
