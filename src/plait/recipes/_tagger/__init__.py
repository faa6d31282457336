"""A part-of-speech tagger, on the public API alone. Read it in this order:

model.py       The network
vocabulary.py  What it knows of a word
corpus.py      Tagged sentences, and batches of them
training.py    Epochs, on threads and on a cluster, and early stopping
scoring.py     Accuracy
files.py       The model's file, and the checkpoint
tagging.py     Tagging a stream
plain_text.py  Cutting plain text into words
"""
