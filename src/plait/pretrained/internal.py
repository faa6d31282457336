"""What the other packages of plait use of this one. None of it is public."""

from plait.pretrained._hub.folder import Config, fetch
from plait.pretrained._hub.replacing import replacing_model
from plait.pretrained._hub.weights import Stored, plain_name
from plait.pretrained._loading import load_encoder
from plait.pretrained._saving import stored_in

__all__ = [
    "Config",
    "Stored",
    "fetch",
    "load_encoder",
    "plain_name",
    "replacing_model",
    "stored_in",
]
