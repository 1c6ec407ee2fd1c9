"""The user's own features, as a build fingerprints them and sends them to its workers."""

import pickle
from collections.abc import Mapping

from genobeam.core import functions
from genobeam.dataset.manifest import Manifest
from genobeam.errors import InputError, quote
from genobeam.inputs.files import InputFile, identify
from genobeam.records.feature import Feature


def inputs(features: Mapping[str, Feature]) -> dict[str, InputFile]:
    return {
        f"feature {name} {number}": identify(path)
        for name, feature in features.items()
        for number, path in enumerate(feature.files)
    }


def decisions(features: Mapping[str, Feature]) -> dict[str, str]:
    found = {}
    for name, feature in features.items():
        channels = f" of {feature.channels}" if feature.channels else ""
        found[f"the feature {name}"] = (
            f"{feature.dtype} {feature.shape}{channels} per {feature.per}, from a function with "
            f"the hash {functions.digest(feature.make)[:16]}"
        )
    return found


def were_made(manifest: Manifest) -> bool:
    return any(subject.startswith("the feature ") for subject in manifest.decisions or ())


def packed(features: Mapping[str, Feature]) -> dict[str, bytes]:
    """Each feature's function, pickled."""
    pickles = {}
    for name, feature in features.items():
        try:
            pickles[name] = functions.pack(feature.make)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"The function of the feature {quote(name)} cannot be sent to workers: {error}. "
                "Open files and connections inside the function."
            ) from None
    return pickles
