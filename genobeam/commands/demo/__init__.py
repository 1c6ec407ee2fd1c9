"""The inputs that `genobeam demo` simulates."""
