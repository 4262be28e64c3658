"""How a row is cut among programs and warps. It is fixed: autotuning would rerun updates that work in place."""

from dataclasses import dataclass

from triton import cdiv, next_power_of_2

# A warp reads fastest with four floats for each of its 32 threads.
_FLOATS_PER_WARP = 128


@dataclass(frozen=True)
class Blocks:
    count: int
    size: int

    @classmethod
    def of(cls, columns: int, most: int) -> "Blocks":
        size = min(most, next_power_of_2(columns))
        return cls(cdiv(columns, size), size)

    @classmethod
    def of_halves(cls, width: int) -> "Blocks":
        return cls.of(cdiv(width, 2), 512)

    @property
    def options(self) -> dict[str, int]:
        return {"BLOCK": self.size, "num_warps": min(8, max(1, self.size // _FLOATS_PER_WARP))}
