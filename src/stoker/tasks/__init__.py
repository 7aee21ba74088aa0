"""The commands. A training job wires a model, data and callbacks into the public Trainer."""
