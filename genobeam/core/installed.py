"""What the light install, which is for reading, leaves out."""

from importlib.util import find_spec

from genobeam.errors import InputError

_NAMES = {"apache_beam": "Apache Beam", "tensorflow": "TensorFlow"}


def require(*modules: str) -> None:
    """Raises an InputError that says what to install, if one of these is missing."""
    if missing := [_NAMES[module] for module in modules if find_spec(module) is None]:
        raise InputError(
            f"This needs {' and '.join(missing)}, which an install of the readers alone leaves "
            "out. In genobeam's checkout, run: pip install ."
        )


def require_pipeline() -> None:
    require(*_NAMES)
