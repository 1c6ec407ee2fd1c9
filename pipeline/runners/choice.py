from genobeam.pipeline.runners import choose
from genobeam.pipeline.runners.beam_options import takes_value

__all__ = ["choose", "takes_value"]
