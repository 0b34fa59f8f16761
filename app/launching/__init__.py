"""The driver of a run, and the launchers that train with one worker and no Ray."""
