"""Small parts that every layer uses: array types, intervals, limits and notes."""
