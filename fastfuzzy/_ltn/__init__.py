"""The adapter behind `patch_ltn`. Only `patch` may be imported before LTNtorch is found."""
