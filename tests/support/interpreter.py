"""Remove two overheads of Triton's interpreter, which are half of its time and do not affect results."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up_interpreter():
    # The overflow checks are computed for each integer operation, and are asserted only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches the language again. Once for each module in a launch is enough.
    patch_language, run_grid, patched_modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def reset_and_run_grid(*arguments, **keywords):
        patched_modules.clear()
        return run_grid(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language_once, reset_and_run_grid
