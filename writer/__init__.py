"""Writing datasets: sample by sample, or from a source format on all cores."""
