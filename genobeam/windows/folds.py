"""Which folds serve as train, valid and test."""

from collections.abc import Sequence

from genobeam.errors import InputError, quote, some, suggest


def hold_out(
    stored: Sequence[str], valid: Sequence[str], test: Sequence[str]
) -> dict[str, list[str]]:
    """The stored splits that make up each of train, valid and test. Train has all the rest.

    A stored split that is itself called valid or test stays so, unless other splits take its name.
    """
    held = [*valid, *test]
    if unknown := [name for name in held if name not in stored]:
        raise InputError(
            f"There is no fold {quote(unknown[0])} to hold out.{suggest(unknown[0], stored)} "
            f"The splits are {some(stored, 12)}."
        )
    if twice := [name for name in held if held.count(name) > 1]:
        raise InputError(f"{twice[0]} is held out twice. Give each fold to valid or to test.")
    chosen = {"valid": list(valid), "test": list(test)}
    for name, parts in chosen.items():
        if name in stored and name not in held:
            if parts:
                raise InputError(
                    f"There is already a split called {name}, which would become part of train. "
                    f"Add it to those given for {name}."
                )
            parts.append(name)
    train = [name for name in stored if name not in chosen["valid"] + chosen["test"]]
    if not train:
        raise InputError("Every split is held out, which leaves nothing for train.")
    return {name: parts for name, parts in ({"train": train} | chosen).items() if parts}
