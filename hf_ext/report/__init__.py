"""report.html: one self-contained page about a run, or comparing several."""
