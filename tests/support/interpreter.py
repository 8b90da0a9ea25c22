"""Spares Triton's interpreter two thirds of its time, which goes into work that has no effect."""

import dataclasses


def speed_up(patch):
    from triton.runtime import interpreter

    # It computes each integer operation again in 64 bits, for an assertion that is switched off.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    # It swaps in its own language at each call of a device function. Once a launch will do.
    swapped, launch = set(), interpreter.GridExecutor.__call__

    def call_device_function(self, *arguments, **options):
        if self.fn.__module__ not in swapped:
            swapped.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **options)

    def launch_afresh(self, *arguments, **options):
        swapped.clear()
        return launch(self, *arguments, **options)

    patch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)
    patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
