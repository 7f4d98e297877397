"""Record the parameters of a package's functions in `signatures.json`, without importing the package.

usage: python tests/backends/signatures/extract.py PACKAGE==VERSION UNPACKED_FOLDER MODULE FUNCTION...

A parameter with a default ends in `=`; `*` precedes those that are keyword-only.
"""

import ast
import json
import sys
from pathlib import Path

DATA = Path(__file__).with_name("signatures.json")


def parameters(arguments):
    if arguments.posonlyargs or arguments.vararg or arguments.kwarg:
        sys.exit("only named parameters can be recorded")
    required = len(arguments.args) - len(arguments.defaults)
    names = [argument.arg + "=" * (index >= required) for index, argument in enumerate(arguments.args)]
    if arguments.kwonlyargs:
        pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        names += ["*", *(argument.arg + "=" * (default is not None) for argument, default in pairs)]
    return " ".join(names)


def main(release, folder, module, *functions):
    tree = ast.parse(Path(folder, *module.split(".")).with_suffix(".py").read_text())
    # The last definition of a name wins, so typing overloads drop out.
    defined = {node.name: node.args for node in tree.body if isinstance(node, ast.FunctionDef)}
    data = json.loads(DATA.read_text()) if DATA.exists() else {}
    data[release] = {"module": module, "functions": {name: parameters(defined[name]) for name in functions}}
    DATA.write_text(json.dumps(data, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
