"""What can be stepped: a model's sampler, and adapters for other libraries."""
