"""Parameters, their collections and initializers, and the trainers that update them."""
