"""Images in a prompt: from a file's bytes to the vectors that the decoder reads in place of embeddings.

decoding    a file, within the limits, as a person sees it. Only here is Pillow imported.
layout      how each family sizes an image, cuts it into tiles and writes it as tokens
patches     a tile as the vision encoder's inputs
reader      a chat's images, and their places among its token ids
prompt      a request's images while it runs: their keys in the prefix cache, and their encoding
"""
