"""The baselines of the hybrid paper. The modules are symbolic links to the files in the top-level baselines/."""
