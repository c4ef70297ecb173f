"""The user's own top-level keys, such as `model` or `paths`. They reach a job only through interpolations.

So a finished config does not have them: their values are in the keys that referred to them.
"""
