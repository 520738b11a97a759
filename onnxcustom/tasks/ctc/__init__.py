"""Models that score each frame, trained by connectionist temporal classification."""
