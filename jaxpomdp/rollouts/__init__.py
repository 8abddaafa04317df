"""The pure loops of an environment and a learner or a policy."""
