from contextlib import nullcontext

root_logger_kept = nullcontext()
