"""The user's hooks: the public `Callback` and `Progress`, and the code that builds and calls them."""
