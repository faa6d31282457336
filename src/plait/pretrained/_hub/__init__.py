"""The files of a model on Hugging Face's hub, read as their own libraries read them."""
