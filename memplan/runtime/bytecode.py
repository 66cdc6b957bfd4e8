"""The instructions of the `vm` executor, and their disassembly."""

from dataclasses import dataclass

from memplan.runtime.signature import ValueType


@dataclass(frozen=True)
class KernelEntry:
    """A native function that was outlined from one op, or from a run of scalar ops."""

    symbol: str
    name: str
    place: str | None
    result_slots: tuple[int, ...]
    is_view: bool
    """Whether its memref result shares the storage of its first operand."""
    layer: str | None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Placement:
    """The name, source location and type of an allocation, or the callee of a call."""

    name: str
    place: str | None
    type: ValueType | None = None
    alignment: int = 1
    is_arena: bool = False

    def __str__(self) -> str:
        return self.type.text if self.type else "arena" if self.is_arena else ""


@dataclass(frozen=True)
class Edge:
    """A control-flow edge. It sets the target's arguments, and releases the `dropped` registers."""

    target: int
    moves: tuple[tuple[int, int], ...]
    """Parallel moves, as `(destination, source)` registers."""
    dropped: tuple[int, ...]
    case: int | None = None
    """The selector's low `width` bits that choose this edge, or None for the default edge."""
    width: int = 1

    def __str__(self) -> str:
        moves = ", ".join(f"r{to} = r{source}" for to, source in self.moves)
        case = "" if self.case is None else f"{self.case}: "
        return f"{case}@{self.target}" + (f"({moves})" if moves else "")


@dataclass(frozen=True)
class Instruction:
    """One VM instruction. `results` are register indices."""

    opcode: str
    results: tuple[int, ...]
    operands: tuple[int, ...]
    immediates: tuple[int, ...] = ()
    """The positions of the operands that are immediates. The others are register indices."""
    made: Placement = Placement("", None)
    """The allocation, or the callee. The field's name is part of the compiled file's format."""
    kernel: KernelEntry | None = None
    edges: tuple[Edge, ...] = ()

    def __str__(self) -> str:
        results = ", ".join(f"r{register}" for register in self.results) + " = " * bool(
            self.results
        )
        operands = (
            f"{'r' * (index not in self.immediates)}{n}" for index, n in enumerate(self.operands)
        )
        details = self.made.name if self.opcode == "call" else self.made, self.kernel or ""
        fields = filter(None, map(str, (*operands, *details, *self.edges)))
        return f"{results}{self.opcode} {', '.join(fields)}".rstrip()


@dataclass(frozen=True)
class BytecodeFunction:
    """A function whose arguments are passed in its first `arguments` registers."""

    name: str
    arguments: int
    registers: int
    instructions: tuple[Instruction, ...]

    def __str__(self) -> str:
        arguments = ", ".join(f"r{index}" for index in range(self.arguments))
        lines = (f"{index:5}  {instruction}" for index, instruction in enumerate(self.instructions))
        return "\n".join([f"function {self.name}({arguments}):", *lines])
