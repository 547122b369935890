"""From a cohort's slide files to its vectors in the lake."""
