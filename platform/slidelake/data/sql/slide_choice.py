"""Which slides a study's `slides` condition lets a model score. External sets and `predict` both ask here.

A slide meets the condition, fails it, or cannot tell: nobody may have said how a new slide was prepared. A model is
trained only on slides that meet it, as in any WHERE clause. It scores those too that cannot tell, unless they are
normal tissue. No other slide has a say.
"""

from slidelake.data.sql.bag_rows import NOT_NORMAL
from slidelake.data.sql.session import Session
from slidelake.data.sql.syntax import Node, parse, quoted, unparse, walk
from slidelake.errors import InputError


def scorable(condition: str) -> str:
    """Return SQL that is true of the slides to score."""
    return f"coalesce(({condition}\n)::BOOLEAN, {NOT_NORMAL})"


def undecided(condition: str) -> str:
    """Return SQL that is true of the slides that are scored though they are not known to meet the condition."""
    return f"(({condition}\n) IS NULL AND {NOT_NORMAL})"


def answerable(session: Session, condition: str) -> str:
    """Put NULL in a condition for each column that no slide has here, and each subquery that cannot run.

    Were there another slide with such a column, these slides would have NULL in it. So they are treated alike.
    """
    if _can_run(session, condition):
        return condition
    tree = parse(f"SELECT ({condition}\n)")
    own = list(walk(tree, skip="subquery"))
    for node in own:
        if node.get("class") == "COLUMN_REF" and not _can_run(session, quoted(node["column_names"][-1])):
            _make_null(node)
    for node in own:
        if node.get("class") == "SUBQUERY" and not _can_run(session, _as_sql(node)):
            _make_null(node)
    return unparse(tree).removeprefix("SELECT ")


def _can_run(session: Session, expression: str) -> bool:
    try:
        session.sql(f"SELECT ({expression}\n) FROM slides")
    except InputError:
        return False
    return True


def _make_null(node: Node) -> None:
    node.clear()
    node.update(parse("SELECT NULL")["statements"][0]["node"]["select_list"][0])


def _as_sql(node: Node) -> str:
    tree = parse("SELECT NULL")
    tree["statements"][0]["node"]["select_list"] = [node]
    return unparse(tree).removeprefix("SELECT ")
