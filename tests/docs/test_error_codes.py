"""The table of docs/errors.md against the codes in the source, wherever in it they stand."""

import ast
import re
from pathlib import Path

from tokenmill.errors import RequestError

ROOT = Path(__file__).parents[2]
PACKAGES = ["shared/tokenmill", "api/tokenmill_api", "worker/tokenmill_worker", "ops/tokenmill_ops"]

# What each f-string can come to, with `{}` for its fields.
FORMATTED = {
    "{}_not_found": {"file_not_found", "batch_not_found"},
    "batch_{}": {"batch_cancelled", "batch_expired"},
}
# A batch row whose error has no code gives the error's type in its place.
STAND_INS = {RequestError("", status=status).body()["error"]["type"] for status in (400, 500)}

LUA_ENDING = re.compile(r"end_job[(,]\s*[\w.]+,\s*'\w+',\s*'(\w+)'")
LUA_REASON = re.compile(r"\{code = '(\w+)'")
LUA_REFUSAL = re.compile(r"return \{'(?!created|exists)(\w+)', \w+\}")


def sources(pattern):
    return [path.read_text() for package in PACKAGES for path in (ROOT / package).rglob(pattern)]


def parameters_of(definition):
    """The names that a call of this function or class fills by position."""
    if not isinstance(definition, ast.ClassDef):
        return [each.arg for each in definition.args.args if each.arg not in ("self", "cls")]
    for member in definition.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            return parameters_of(member)
    return [member.target.id for member in definition.body if isinstance(member, ast.AnnAssign)]


def named_values(node, signatures):
    """Pairs of a name and the expression that this node gives it."""
    match node:
        case ast.keyword(arg=name, value=value):
            yield name, value
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            yield name, value
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            yield from zip(map(ast.unparse, names), values, strict=False)
        case ast.Dict(keys=keys, values=values):
            yield from zip((getattr(key, "value", None) for key in keys), values, strict=True)
        case ast.Call(func=ast.Name(id=callee) | ast.Attribute(attr=callee), args=values):
            yield from zip(signatures.get(callee, ()), values, strict=False)
        case ast.Tuple(elts=[ast.Attribute(value=ast.Name(id="Status")), code, _]):
            yield "code", code  # an ending: status, code and message


def texts_of(expression):
    match expression:
        case ast.Constant(value=str(text)) if text:
            return {text}
        case ast.JoinedStr(values=parts):
            form = "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
            assert form in FORMATTED, f"say in FORMATTED which codes {form!r} can be"
            return FORMATTED[form]
        case ast.IfExp(body=first, orelse=second) | ast.BoolOp(values=[first, *_, second]):
            return texts_of(first) | texts_of(second)
    return set()


def python_codes():
    """Every text that is given to a parameter, a variable or a key named `code`."""
    nodes = [node for source in sources("*.py") for node in ast.walk(ast.parse(source))]
    signatures = {
        node.name: parameters_of(node)
        for node in nodes
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        and node.name != "__init__"  # which every class has, each with its own parameters
        and "code" in parameters_of(node)
    }
    pairs = (pair for node in nodes for pair in named_values(node, signatures))
    return {text for name, value in pairs if name == "code" for text in texts_of(value)}


def lua_codes():
    scripts = "\n".join(sources("*.lua"))
    return {
        code for form in (LUA_ENDING, LUA_REASON, LUA_REFUSAL) for code in form.findall(scripts)
    }


def test_the_table_has_each_code_of_the_source_once_and_no_other():
    page = (ROOT / "docs" / "errors.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \|", page, re.MULTILINE)
    assert len(documented) == len(set(documented))
    assert set(documented) == python_codes() | lua_codes() | STAND_INS
