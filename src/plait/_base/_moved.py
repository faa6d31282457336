"""The old names of modules that have moved. They still import, because pickles name them.

When you move a module that a release has shipped, add a row here.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "plait.cluster._all_reduce": "plait.cluster._training.all_reduce",
    "plait.cluster._collectives": "plait.cluster._training.collectives",
    "plait.cluster._distribute": "plait.cluster._training.distribute",
    "plait.cluster._embedding": "plait.cluster._training.embedding",
    "plait.cluster._file": "plait.cluster._hosts.file",
    "plait.cluster._mpirun": "plait.cluster._hosts.mpirun",
    "plait.cluster._placement": "plait.cluster._launching.placement",
    "plait.cluster._replicas": "plait.cluster._training.replicas",
    "plait.cluster._served": "plait.cluster._training.served",
    "plait.cluster._servers": "plait.cluster._training.servers",
    "plait.cluster._world": "plait.cluster._training.world",
    "plait.dynet._arguments": "plait.dynet._expressions.arguments",
    "plait.dynet._birnn": "plait.dynet._builders.birnn",
    "plait.dynet._collection": "plait.dynet._model.collection",
    "plait.dynet._convolutions": "plait.dynet._operations.convolutions",
    "plait.dynet._coupled_lstms": "plait.dynet._builders.coupled_lstms",
    "plait.dynet._elementwise": "plait.dynet._operations.elementwise",
    "plait.dynet._errors": "plait.dynet._expressions.errors",
    "plait.dynet._expression": "plait.dynet._expressions.expression",
    "plait.dynet._graph": "plait.dynet._expressions.graph",
    "plait.dynet._initializers": "plait.dynet._model.initializers",
    "plait.dynet._inputs": "plait.dynet._operations.inputs",
    "plait.dynet._layout": "plait.dynet._expressions.layout",
    "plait.dynet._linear_algebra": "plait.dynet._operations.linear_algebra",
    "plait.dynet._losses": "plait.dynet._operations.losses",
    "plait.dynet._lstm": "plait.dynet._builders.lstm",
    "plait.dynet._lstm_steps": "plait.dynet._operations.lstm_steps",
    "plait.dynet._meta_files": "plait.dynet._files.meta_files",
    "plait.dynet._native": "plait.dynet._expressions.native",
    "plait.dynet._number_lines": "plait.dynet._files.number_lines",
    "plait.dynet._parameters": "plait.dynet._model.parameters",
    "plait.dynet._pending": "plait.dynet._expressions.pending",
    "plait.dynet._plain_rnns": "plait.dynet._builders.plain_rnns",
    "plait.dynet._random": "plait.dynet._operations.random",
    "plait.dynet._reductions": "plait.dynet._operations.reductions",
    "plait.dynet._rnn": "plait.dynet._builders.rnn",
    "plait.dynet._selection": "plait.dynet._operations.selection",
    "plait.dynet._shapes": "plait.dynet._operations.shapes",
    "plait.dynet._softmax": "plait.dynet._operations.softmax",
    "plait.dynet._softmax_builders": "plait.dynet._builders.softmax",
    "plait.dynet._special": "plait.dynet._operations.elementwise",
    "plait.dynet._tensor": "plait.dynet._expressions.tensor",
    "plait.dynet._text_files": "plait.dynet._files.text_files",
    "plait.dynet._trainers": "plait.dynet._model.trainers",
    "plait.engine._array_executor": "plait.testing._array_executor",
    "plait.engine._array_rules": "plait.testing._array_rules",
    "plait.engine._arrays": "plait._base._arrays",
    "plait.engine._checks": "plait._base._checks",
    "plait.engine._locks": "plait._base._locks",
    "plait.engine._machine": "plait._base._machine",
    "plait.engine._rank": "plait.cluster._training.collectives",
    "plait.engine._saving": "plait.saving._files",
    "plait.nn._vector_files": "plait.io._vector_files",
    "plait.pserver._barrier": "plait.pserver._server.barrier",
    "plait.pserver._checkpoint": "plait.pserver._server.checkpoint",
    "plait.pserver._connection": "plait.pserver._server.connection",
    "plait.pserver._links": "plait.pserver._client.links",
    "plait.pserver._listeners": "plait.pserver._server.listeners",
    "plait.pserver._membership": "plait.pserver._client.membership",
    "plait.pserver._optimizer": "plait.pserver._client.optimizer",
    "plait.pserver._session": "plait.pserver._server.session",
    "plait.pserver._shard": "plait.pserver._server.shard",
    "plait.pserver._storage": "plait.pserver._server.storage",
    "plait.pserver._tables": "plait.pserver._client.tables",
    "plait.optim._rules": "plait.optim._algorithms",
}


class _MovedModules:
    """A finder and loader. It does not derive from `importlib.abc`, which is slow to import."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        new = importlib.import_module(MOVED[module.__name__])
        # A public name may have moved on to another file, and its package still has it.
        package = sys.modules[module.__name__.rpartition(".")[0]]
        names = {name: getattr(package, name) for name in package.__all__} | vars(new)
        vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


def allow_old_module_names() -> None:
    sys.meta_path.append(_MovedModules())
