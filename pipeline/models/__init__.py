"""From the names that users give classifiers and generators to models that have been checked."""
