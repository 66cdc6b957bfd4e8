"""Attaches models to ops from outside their classes, like MLIR's external models."""

from collections.abc import Callable

from xdsl.ir import Operation

from memplan.dialects.locations import get_op_name


class OpInterface[Model]:
    """Maps ops to models. Ops are registered by class or by name, and matched by name.

    `"dialect.*"` matches the ops of a dialect that have no more specific model.
    """

    def __init__(self, *, unregistered: bool = False) -> None:
        """Creates an empty registry. It matches unregistered ops only if `unregistered` is set."""
        self._models: dict[str, Model] = {}
        self._resolved: dict[str, Model | None] = {}
        self._unregistered = unregistered

    def attach(self, *ops: type[Operation] | str) -> Callable[[Model], Model]:
        """Returns a decorator that registers its argument as the model of `ops`."""

        def register(model: Model) -> Model:
            self._models |= {op if isinstance(op, str) else op.name: model for op in ops}
            self._resolved.clear()
            return model

        return register

    def __bool__(self) -> bool:
        return bool(self._models)

    def lookup(self, op: Operation) -> Model | None:
        name = get_op_name(op) if self._unregistered else op.name
        if name not in self._resolved:
            dialect_model = self._models.get(name.partition(".")[0] + ".*")
            self._resolved[name] = self._models.get(name) or dialect_model
        return self._resolved[name]
