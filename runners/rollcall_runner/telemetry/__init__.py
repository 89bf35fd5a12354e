"""Records what a run reports about itself: metrics, timings and its manifest."""
