"""A part-of-speech tagger, on the public API alone. Read it in this order:

model.py       The network
vocabulary.py  What it knows of a word
corpus.py      Tagged sentences, and batches of them
training.py    Epochs, on threads and on a cluster, and early stopping
scoring.py     Accuracy
files.py       The model's file, and the checkpoint
tagger.py      A trained tagger, as a Python program uses it
tagging.py     Tagging a stream, as the command does
plain_text.py  Cutting plain text into words
multiword.py   Tokens that stand for several words, such as "didn't"
"""
