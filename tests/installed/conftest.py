from tests.rigs.installed import installed

__all__ = ["installed"]
