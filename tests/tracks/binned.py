"""Targets from planning and binning alone, which is much quicker than a whole build."""

from genobeam.errors import Notes
from genobeam.inputs.files import identify
from genobeam.jobs import commands
from genobeam.jobs.targets import Tracks
from genobeam.options.build import BuildConfig
from genobeam.tracks.formats import open_track
from genobeam.tracks.spec import Track, TrackSpec
from genobeam.validation.plain_targets import bounds


def opened(path, contigs):
    """Opens a file as a track with no settings."""
    spec = TrackSpec(identifier="t", file=str(path), sum_stat="sum", strand_pair=0)
    return open_track(Track(spec, identify(str(path))), contigs)


def planned_store(notes=None, **options):
    notes = notes or Notes()
    plan = commands.plan(commands.resolve(BuildConfig(**options), notes), notes)
    [bins] = [each.bins for each in plan.source.feature_sources if isinstance(each, Tracks)]
    return bins.placed(1)


def binned_targets(notes=None, **options):
    """{(contig, start of the labelled span): (bins, tracks)} in record order, validated."""
    store = planned_store(notes, **options)
    for task in range(len(store.tasks)):
        store.run(task, lambda done: None)
    found = {}
    for row, targets in enumerate(store.read(0, len(store.start))):
        contig, start = int(store.contig[row]), int(store.start[row])
        for track, values in zip(store.tracks, targets.T, strict=True):
            with open_track(track, store.grid.contigs) as file:
                low, high = bounds(file, track.spec, store.grid, store.rules, contig, start)
            assert ((low <= values) & (values <= high)).all()
        found[store.grid.contigs.names[contig], start] = targets
    return found
