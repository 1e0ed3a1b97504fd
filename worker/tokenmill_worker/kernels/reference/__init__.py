"""Plain torch kernels. They run anywhere, and every tuned kernel is tested against them."""
