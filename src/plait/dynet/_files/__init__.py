"""DyNet's file formats: text model files, and the `.meta` files of `save`."""
