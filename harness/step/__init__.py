"""The Strategy that owns a step: what is replayed, and what may be skipped."""
