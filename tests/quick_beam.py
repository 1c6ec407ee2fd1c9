"""Spares Beam from working out the same things again, which is most of the time of a small build.

Tests that start a process of their own get Beam as it is.
"""

import argparse
import bz2
import copy
import inspect
import sys
import threading
from functools import lru_cache, partial
from types import SimpleNamespace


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


def remember_flags(patch):
    """Each build parses the same flags for 17 kinds of options."""
    from apache_beam.options.pipeline_options import PipelineOptions

    parse, known = PipelineOptions.__init__, {}

    def remembered(options, flags=None, **values):
        if values or flags is None or isinstance(flags, str):
            parse(options, flags, **values)
            return
        key = type(options), *flags
        if key not in known:
            parse(options, flags)
            known[key] = vars(options._visible_options)
        parsed = {name: copy.copy(value) for name, value in known[key].items()}
        options._flags, options._all_options = flags, parsed
        options._visible_options = argparse.Namespace(**parsed)

    patch.setattr(PipelineOptions, "__init__", remembered)


def remember_state_specs(patch):
    """Each build searches every method of the same few DoFns for state and timers 150 times."""
    from apache_beam.transforms import userstate

    search, known = userstate.get_dofn_specs, {}

    def remembered(dofn):
        key = type(dofn), *(own.__func__ for own in vars(dofn).values() if inspect.ismethod(own))
        if key not in known:
            known[key] = search(dofn)
        return tuple(map(set, known[key]))

    patch.setattr(userstate, "get_dofn_specs", remembered)


def remember_sources(patch):
    """Each build reads the source of the same few methods, to see if they both yield and return."""
    from apache_beam.transforms import core

    read, known = core._get_function_body_without_inners, {}

    def remembered(function):
        if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
            return read(function)
        if code not in known:
            known[code] = read(function)
        return known[code]

    patch.setattr(core, "_get_function_body_without_inners", remembered)


def remember_compression(patch):
    """Each build compresses and inflates the same few pickled functions with bzip2."""
    from apache_beam.internal import cloudpickle_pickler

    known = {name: lru_cache(1024)(getattr(bz2, name)) for name in ("compress", "decompress")}
    patch.setattr(cloudpickle_pickler, "bz2", SimpleNamespace(**known))


def skip_bookkeeping(patch):
    """Beam records the stack that made each type hint, and weighs each side input."""
    from apache_beam.runners.worker import statecache
    from apache_beam.typehints import decorators

    patch.setattr(decorators, "TRACEBACK_LIMIT", -2)  # it adds two, so this asks for no frames
    patch.setattr(statecache, "get_deep_size", lambda *values: sum(map(sys.getsizeof, values)))


def remember_graphs(patch):
    """Local jobs with the same numbers of tasks have the same graph, but for the job that it holds.

    So each such graph is made once, by the product, and is lent to one job at a time. Beam still
    pickles each job and runs its graph.
    """
    from apache_beam.internal import pickler

    from genobeam.transforms import stages

    add, lock, graphs = stages.add_job, threading.Lock(), []

    def remembered(pipeline, staged, execute=None):
        thread = threading.current_thread()
        if thread.name != "genobeam-engine":
            add(pipeline, staged, execute)
            return
        numbers = [stage.numbers(staged) for stage in stages.STAGES if stage.numbers]
        key = numbers, stages.LANES, list(pipeline.options._flags)
        with lock:
            graph = next((g for g in graphs if g.key == key and not g.thread.is_alive()), None)
            if graph is None:
                graphs.append(graph := SimpleNamespace(key=key, number=len(graphs), proto=None))
            graph.thread = thread
        _borrowers[graph.number] = execute, pickler.loads(pickler.dumps(staged))
        if graph.proto is None:
            add(pipeline, _left_out(staged), partial(_execute, graph.number))
        make = pipeline.to_runner_api

        def to_runner_api(**settings):
            graph.proto = graph.proto or make(**settings)
            return copy.deepcopy(graph.proto)

        pipeline.to_runner_api = to_runner_api

    patch.setattr(stages, "add_job", remembered)


_borrowers = {}
"""The runner's function and the job, by the number of the graph that they have."""


def _execute(graph, stage, _zero, element):
    execute, staged = _borrowers[graph]
    return execute(stage, staged, element)


def _left_out(staged):
    """The same job, for making a graph, in which it is pickled as a mere zero."""

    class LeftOut(type(staged)):
        def __reduce_ex__(self, protocol):
            return int, ()

    job = object.__new__(LeftOut)
    vars(job).update(vars(staged))
    return job


PATCHES = (
    remember_signatures,
    remember_views,
    remember_flags,
    remember_state_specs,
    remember_sources,
    remember_compression,
    skip_bookkeeping,
    remember_graphs,
)
