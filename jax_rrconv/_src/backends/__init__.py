"""What a primitive can be lowered to: plain JAX operations, or the native kernels."""
