"""The Triton back end. Nothing here is imported until a tensor needs it."""
