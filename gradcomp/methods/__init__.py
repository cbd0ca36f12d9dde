"""The methods: what each sends, and how it reads what comes back."""

from gradcomp.methods.base import Method
from gradcomp.methods.dense import Dense
from gradcomp.methods.dgc import DGC
from gradcomp.methods.topk import TopK

__all__ = ["DGC", "Dense", "Method", "TopK"]
