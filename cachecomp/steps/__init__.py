"""What each transform means: how it is recognised, how it draws, how it lowers to kernels."""
