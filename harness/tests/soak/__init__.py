"""Long repeats, which look for rare failures: `make soak`. No release waits for them."""
