import ast
import inspect

from shards import native
from tests.support.common import ROOT


def test_the_stubs_have_each_function_of_the_core_with_its_arguments():
    tree = ast.parse((ROOT / "shards/native/_core.pyi").read_text())
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    stubs = {node.name: [each.arg for each in node.args.args] for node in functions}
    built = inspect.getmembers(native.core, inspect.isbuiltin)
    assert stubs == {name: list(inspect.signature(each).parameters) for name, each in built}
