"""Finds what to preload for a program, by reading its source. It runs only edits of `sys.path`."""

from __future__ import annotations

import ast
import contextlib
import os
import pathlib
import sys
from importlib.machinery import PathFinder
from typing import Any, Iterator, NamedTuple

# What libraries import only at first use, which training always gets to.
LAZY = {
    "torch": ["torch._dynamo", "torch.utils.serialization"],
    "transformers": [
        "transformers.modeling_utils",
        "transformers.modeling_layers",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    ],
    "numpy": ["numpy.random"],
}

# Calls that change the environment or the search for modules in a way that the source does not show.
LOADERS = {"load_dotenv", "read_env", "read_dotenv", "setup_root", "addsitedir"}
# Calls that change what a later import would find or draw.
OTHER_EFFECTS = {"chdir", "seed", "manual_seed", "seed_everything", "set_seed"}
LIST_EDITS = {"append", "extend", "insert", "pop", "remove"}
PATH_FUNCTIONS = {
    *(
        "Path",
        "absolute",
        "abspath",
        "as_posix",
        "cwd",
        "dirname",
        "exists",
        "expanduser",
        "getcwd",
    ),
    *("isdir", "join", "joinpath", "normpath", "realpath", "resolve", "split", "str"),
}
PATH_MODULES = {"os": os, "os.path": os.path, "pathlib": pathlib, "sys": sys}


class Unit(NamedTuple):
    """One import, with what the program has done by then."""

    # A module, and after a colon a name that is taken from it.
    name: str
    is_named: bool = False
    # The environment variables that the program has changed.
    changed: list[str] = []  # noqa: RUF012
    # `None` is the path that the program starts with.
    path: list[str] | None = None
    # A rank was seen to import it, and the source need not show that.
    is_learned: bool = False
    # The user's own code asked for it, and not a library.
    by_program: bool = False
    after_seed: bool = False
    after_group: bool = False


def package_of(name: str) -> str:
    return name.replace(":", ".").partition(".")[0]


def is_installed(path: str) -> bool:
    return "-packages/" in path


def is_standard(path: str) -> bool:
    return path.startswith(ast.__file__.rpartition("/")[0]) and not is_installed(path)


def is_own(path: str) -> bool:
    return not (is_installed(path) or is_standard(path) or path.startswith("<"))


def read_source(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def source_of(name: str, search: list[str] | None = None) -> str | None:
    """The file or folder that a module would come from."""
    origin = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, search)
        if spec is None:
            return None
        search = list(spec.submodule_search_locations or [])
        origin = spec.origin or search[0]
    return origin


def has_certain_body(statement: ast.stmt) -> bool:
    is_main = isinstance(statement, ast.If) and "'__main__'" in ast.dump(statement.test)
    return is_main or isinstance(statement, (ast.Try, ast.With))


def certain(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements that run whenever the file does. Other imports might never happen."""
    for statement in body:
        yield statement
        if has_certain_body(statement):
            yield from certain(getattr(statement, "body"))  # noqa: B009


def called(node: ast.AST) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", None)


def edited(node: ast.AST, methods: set[str]) -> str:
    """The source of what a node stores into, or calls one of `methods` on."""
    if isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        return ast.dump(node.value if isinstance(node, ast.Subscript) else node)
    if isinstance(node, ast.Call) and called(node) in methods:
        return ast.dump(getattr(node.func, "value", node.func))
    return ""


def edits_path(node: ast.AST) -> bool:
    target = edited(node, LIST_EDITS)
    return "id='sys'" in target and "attr='path'" in target


def variables_set(node: ast.AST) -> list[str | None]:
    """The names that a node puts into the environment. `None` is one that is computed."""
    if (
        "'environ'" not in edited(node, {"setdefault", "update", "pop"})
        and called(node) != "putenv"
    ):
        return []
    keys: list[Any] = [getattr(node, "slice", None)]
    if isinstance(node, ast.Call):
        keys = [key for first in node.args[:1] for key in getattr(first, "keys", [first])]
        keys += [ast.Constant(word.arg) for word in node.keywords if called(node) == "update"]
    # Before Python 3.9, an index is wrapped.
    keys = [key.value if type(key).__name__ == "Index" else key for key in keys]
    return [key.value if isinstance(key, ast.Constant) else None for key in keys]  # type: ignore[misc]


def run_if_about_paths(statement: ast.stmt, names: dict[str, Any]) -> bool:
    """Runs a statement that only computes paths or edits `sys.path`, and says whether it did."""
    allowed = PATH_FUNCTIONS | LIST_EDITS
    for node in ast.walk(statement):
        is_simple = isinstance(node, (ast.Assign, ast.AugAssign, ast.Expr, ast.If))
        if isinstance(node, ast.stmt) and not is_simple:
            return False
        if isinstance(node, ast.Call) and called(node) not in allowed:
            return False
        if edited(node, LIST_EDITS) and not edits_path(node):
            return False
        # These differ between ranks.
        if getattr(node, "attr", None) in ("environ", "argv"):
            return False
    with contextlib.suppress(Exception):
        exec(compile(ast.Module([statement], []), names["__file__"], "exec"), names)
        return True
    return False


class Program:
    """A script or module, followed through the user's own modules."""

    def __init__(self, path: str | None, package: str) -> None:
        # The names of units, each with the variables that the program has set by then.
        self.imports: dict[str, list[str]] = {}
        # By variable: the imports that come after the program has set it.
        self.set_before: dict[str, set[str]] = {}
        # What the program does that cannot be done here, and the packages that it imports later.
        self.barrier: str | None = None
        self.after_barrier: list[str] = []
        # The same, if it changes what any module would read.
        self.hidden_change: str | None = None
        # By package that is imported before the barrier: `sys.path` at that time.
        self.paths: dict[str, list[str]] = {}
        # Those that have not been called yet, each with its package and its module's names.
        self.functions: dict[str, tuple[ast.FunctionDef, str, dict[str, Any]]] = {}
        self.sources: dict[str, bytes | None] = {}
        first_path = list(sys.path)
        self.read(path, package)
        self.last_path, sys.path[:] = list(sys.path), first_path

    def is_current(self) -> bool:
        return all(read_source(path) == source for path, source in self.sources.items())

    def plan(self) -> object:
        """All that preloading depends on."""
        return list(self.imports.items()), self.set_before, self.barrier, self.paths, self.last_path

    def read(self, path: str | None, package: str) -> None:
        if not path or path in self.sources:
            return
        self.sources[path] = read_source(path)
        try:
            tree = ast.parse(self.sources[path] or b"")
        except (SyntaxError, ValueError):
            # The rank will report it.
            return
        names = {"__file__": os.path.abspath(path), "__builtins__": {"str": str}}
        self.walk(tree.body, package, names)

    def walk(self, body: list[ast.stmt], package: str, names: dict[str, Any]) -> None:
        for statement in certain(body):
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    name = alias.name if alias.asname else alias.name.partition(".")[0]
                    if name in PATH_MODULES:
                        names[alias.asname or name] = PATH_MODULES[name]
                    self.follow(alias.name, [])
            elif isinstance(statement, ast.ImportFrom):
                parts = package.split(".")
                base = parts[: len(parts) + 1 - statement.level] if statement.level else []
                name = ".".join(filter(None, [*base, statement.module]))
                for alias in statement.names:
                    if name in PATH_MODULES and alias.name in PATH_FUNCTIONS:
                        names[alias.asname or alias.name] = getattr(PATH_MODULES[name], alias.name)
                self.follow(name, [alias.name for alias in statement.names if alias.name != "*"])
            elif isinstance(statement, ast.FunctionDef):
                self.functions[statement.name] = (statement, package, names)
            elif not has_certain_body(statement) and not isinstance(statement, ast.ClassDef):
                self.enter_calls(getattr(statement, "value", None))
                self.note_statement(statement, names)

    def enter_calls(self, expression: ast.AST | None) -> None:
        """Follows the functions that an expression always calls, such as `sys.exit(main())`."""
        if not isinstance(expression, ast.Call):
            return
        for argument in expression.args:
            self.enter_calls(argument)
        if isinstance(expression.func, ast.Name) and expression.func.id in self.functions:
            function, package, names = self.functions.pop(expression.func.id)
            hidden = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
            visible = {name: value for name, value in names.items() if name not in hidden}
            # What follows a `return` under a condition may never run.
            nodes = [list(ast.walk(statement)) for statement in function.body]
            ends = [
                any(isinstance(node, (ast.Return, ast.Yield)) for node in each) for each in nodes
            ]
            count = [*ends, True].index(True) + 1
            self.walk(function.body[:count], package, visible)
            self.note_effects([node for each in nodes[count:] for node in each])

    def note_statement(self, statement: ast.stmt, names: dict[str, Any]) -> None:
        nodes = list(ast.walk(statement))
        may_matter = isinstance(statement, ast.Assign) or any(map(edits_path, nodes))
        if may_matter and run_if_about_paths(statement, names):
            return
        for node in nodes:
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                names.pop(node.id, None)
        self.note_effects(nodes)

    def note_effects(self, nodes: list[ast.AST]) -> None:
        for node in nodes:
            name, variables = called(node), variables_set(node)
            for variable in filter(None, variables):
                self.set_before.setdefault(variable, set())
            if name in LOADERS or None in variables or edits_path(node):
                what = "changes sys.path" if edits_path(node) else "sets environment variables"
                change = f"calls {name}" if name in LOADERS else what
                self.hidden_change = self.hidden_change or change
                self.barrier = self.barrier or change
            elif name in OTHER_EFFECTS:
                self.barrier = self.barrier or f"calls {name}"
            if name and name in self.functions:
                self.note_effects(list(ast.walk(self.functions.pop(name)[0])))

    def follow(self, name: str, taken: list[str]) -> None:
        top = name.partition(".")[0]
        origin = source_of(top) if top and top not in sys.builtin_module_names else None
        if origin is None or is_standard(origin):
            return
        if top not in self.paths and not self.barrier:
            self.paths[top] = list(sys.path)
            for later in self.set_before.values():
                later.add(top)
        if not is_installed(origin):
            for module in [top, name, *(f"{name}.{each}" for each in taken)]:
                path = source_of(module) or ""
                is_package = path.endswith("__init__.py")
                self.read(path, module if is_package else module.rpartition(".")[0])
        elif not self.barrier:
            for unit in [top, name, *(f"{name}:{each}" for each in taken)]:
                self.imports.setdefault(unit, list(self.set_before))
        elif top not in self.paths:
            self.after_barrier.append(top)


def program(target: list[str]) -> Program:
    """`target` is what follows the interpreter's options."""
    if target[0] == "-m":
        name = target[1] + ".__main__" if source_of(target[1] + ".__main__") else target[1]
        return Program(source_of(name), name.rpartition(".")[0])
    return Program(sys.argv[1] if target[0] == "-c" and sys.argv[1:] else target[0], "")
