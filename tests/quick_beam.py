"""Spares Beam from working out the same things again, which is half the time of a small build.

Tests that start a process of their own get Beam as it is.
"""

import inspect


def remember_signatures(patch):
    """Each build reads the signatures of the same few methods 5,000 times."""
    from apache_beam.transforms import core

    read, known = core.get_function_args_defaults, {}

    def remembered(function):
        if not inspect.ismethod(function):
            return read(function)
        if function.__func__ not in known:
            known[function.__func__] = read(function)
        return tuple(map(list, known[function.__func__]))

    patch.setattr(core, "get_function_args_defaults", remembered)


def remember_views(patch):
    """Each view of the options makes a parser. Views share their values, so one of each will do."""
    from apache_beam.options.pipeline_options import PipelineOptions

    make, known = PipelineOptions.view_as, {}

    def remembered(options, kind):
        key = id(options._all_options), kind  # the view keeps that dict alive
        if key not in known:
            known[key] = make(options, kind)
        return known[key]

    patch.setattr(PipelineOptions, "view_as", remembered)
