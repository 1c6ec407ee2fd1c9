"""Beam transforms for your own pipelines. They give the same records as `genobeam build`."""

from genobeam.transforms.windows import OneHotEncode, ReadWindows, ToExample

__all__ = ["OneHotEncode", "ReadWindows", "ToExample"]
