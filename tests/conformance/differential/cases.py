"""What the script and its test both need to know."""

# The last is the one that is inspected.
STEPS = 8
MIDDLE_STEP = 2
KINDS = ("plain", "rnn", "parametrized", "compiled", "lightning_module", "hugging_face")
KINDS += ("own_getstate",)
_ENDINGS = ("returns", "breaks", "raises")
ENDINGS = {
    "accelerate": (*_ENDINGS, "frees"),
    "fabric": _ENDINGS,
    "lightning": _ENDINGS,
    "plain": _ENDINGS,
    "transformers": (*_ENDINGS, "frees"),
}
