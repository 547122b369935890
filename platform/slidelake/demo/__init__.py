"""The whole job on a small synthetic cohort."""
