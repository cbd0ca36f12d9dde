from collections.abc import Sequence

class DType:
    float32: DType
    float64: DType
    float16: DType
    bfloat16: DType

class Table:
    def __init__(
        self,
        dtype: DType,
        size: Sequence[int],
        gradient: Sequence[int],
        **columns: Sequence[float],
    ) -> None: ...

class Kernels:
    def select(self, table: Table, payload: int, masking: bool, threads: int) -> None: ...
    def scatter_mean(
        self, table: Table, payloads: int, peers: int, divisor: float, status: int, threads: int
    ) -> None: ...
    def flatten(self, table: Table, flat: int, masking: bool, threads: int) -> None: ...
    def unflatten(
        self, table: Table, flat: int, divisor: float, status: int, threads: int
    ) -> None: ...
    def sum_squares(self, table: Table, sums: int, threads: int) -> None: ...

supported: dict[str, Kernels]
threaded: bool
