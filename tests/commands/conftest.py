from tests.commands.runs import learned

__all__ = ["learned"]
