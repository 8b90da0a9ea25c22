"""The adapter behind `patch_ltn`."""
