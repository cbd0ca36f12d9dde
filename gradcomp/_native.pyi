from collections.abc import Sequence

class DType:
    float32: DType
    float64: DType
    float16: DType
    bfloat16: DType

class Rule: ...

class Packing:
    def __init__(self, rule: Rule, bits: int, parameter: float) -> None: ...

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
    def sample(self, table: Table, payload: int, key: int, threads: int) -> None: ...
    def pack(
        self, table: Table, packing: Packing, key: int, payload: int, threads: int
    ) -> None: ...
    def unpack_mean(
        self,
        table: Table,
        packing: Packing,
        payloads: int,
        peers: int,
        divisor: float,
        status: int,
        threads: int,
    ) -> None: ...
    def list_bits(self, words: int, count: int, positions: int, room: int) -> int: ...
    def set_bits(self, positions: int, listed: int, words: int, count: int) -> bool: ...
    def multiply(self, table: Table, rank: int, left: int, right: int, threads: int) -> None: ...
    def project(self, table: Table, rank: int, left: int, right: int, threads: int) -> None: ...
    def reconstruct(
        self,
        table: Table,
        rank: int,
        left: int,
        right: int,
        divisor: float,
        status: int,
        threads: int,
    ) -> None: ...
    def orthonormalise(self, table: Table, redraw: bool, key: int, threads: int) -> None: ...
    def flatten(self, table: Table, flat: int, masking: bool, threads: int) -> None: ...
    def unflatten(
        self, table: Table, flat: int, divisor: float, status: int, threads: int
    ) -> None: ...
    def sum_squares(self, table: Table, sums: int, threads: int) -> None: ...

supported: dict[str, Kernels]
threaded: bool
