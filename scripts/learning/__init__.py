"""How well the learners learn. docs/learning.md has the method."""
