"""Static analysis of a shell script: the commands that it would run."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

UNKNOWN_PROGRAM = "$"  # Represents a program whose name comes from a variable or a substitution.

_MAX_NESTING_DEPTH = 8  # Of scripts within the string arguments of other scripts.
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "fish"}
_SCRIPT_OPTIONS = {
    **dict.fromkeys([*_SHELLS, "su", "flock", "script"], r"-[a-zA-Z]*c[a-zA-Z]*|--command"),
    "env": r"-[a-z]*S|--split-string",
}
_PROGRAMS_THAT_EVALUATE_ARGUMENTS = {"eval", "trap", "watch"}
# There are too many wrappers to list, so any argument may be a program unless it follows these.
_PROGRAMS_THAT_RUN_NO_ARGUMENT = {
    *("echo", "printf", ":", "true", "false", "test", "cat", "tee", "ls", "touch", "mkdir"),
    *("grep", "egrep", "fgrep", "rg", "ag", "sed", "awk", "jq"),
    *("man", "tldr", "help", "which", "type", "git", "gh"),
}
# An assignment, or a wrapper with its options, that runs the rest of the arguments as a command.
_WRAPPER = re.compile(
    r"(\w+=\S* |(\S*/)?(env( -u \S+)*|exec|command|time( -p)?|nohup|nice( -n \S+| -\d+)?"
    r"|timeout( -[ks] \S+| -\S+)* [\d.]+[smhd]?) (?!-))*"
)
_CHANGES_PATH = re.compile(r"\bPATH=|\bactivate\b|(^|[;&|(\n]\s*)(\.|source|eval)\s")
_SUBSHELL_NODE_TYPES = {"subshell", "command_substitution", "process_substitution"}
_SEQUENCE_NODE_TYPES = {"program", "subshell", "compound_statement"}
_BACKTICK_PATTERN = re.compile(r"\\.|`((?:\\.|[^`\\])*)`", re.DOTALL)
_ANSI_C_ESCAPE = re.compile(r"""\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|[0-3]?[0-7]{1,2}|[nt\\'"])""")
_CAN_EXIT_EARLY = re.compile(r"\bset\s[^;\n]*-\w*e|\berrexit\b|\bexit\b(?!\s+0)")
_ALWAYS_SUCCEEDS = re.compile(r"((/\S*/)?true|:|exit 0|echo|printf|cd)(\s|$)")


class Command(NamedTuple):
    arguments: tuple[str, ...]  # Unquoted. Variables and substitutions are not expanded.
    directory: str  # The working directory after each preceding `cd`, relative to the initial one.
    source_arguments: tuple[str, ...]  # As written, with their quotes.
    parent: "Command | None"  # The command that passes this one to another shell.

    def find_calls(self, program: str) -> Iterator[tuple[str, ...]]:
        """Yield the arguments of each possible call of `program`, by any path or wrapper."""
        for index, name in _find_programs(self.arguments):
            if name == program:
                yield self.arguments[index + 1 :]


@dataclass
class _ShellState:
    directory: str


def list_commands(script: str) -> Iterator[Command]:
    """Yield each command that `script` itself runs, without its wrappers and assignments.

    Unlike `parse_commands`, it omits what is passed to a program other than a shell, as in
    `docker run IMAGE sh -c COMMAND`.
    """
    for command in parse_commands(script):
        if command.arguments and _is_run_directly(command):
            count = _count_wrapper_arguments(command.arguments)
            yield command._replace(
                arguments=command.arguments[count:],
                source_arguments=command.source_arguments[count:],
            )


def list_status_sources(script: str) -> Iterator[tuple[str, ...]]:
    """Yield the arguments, without wrappers, of each command whose failure may fail `script`.

    That omits `a` in `a || true`, and in `a; echo done` unless `script` can exit early.
    """
    sequence_types = () if _CAN_EXIT_EARLY.search(script) else _SEQUENCE_NODE_TYPES
    stack = [_parse_script(script)]
    while stack:
        node = stack.pop()
        if node.type == "test_command":
            yield ("test",)
        elif node.type == "command" and (arguments := _get_arguments(node, _remove_quotes)):
            yield arguments[_count_wrapper_arguments(arguments) :]
        if not ((node.type in sequence_types or _is_or_list(node)) and _ends_in_success(node)):
            stack += node.named_children


def flatten_arguments(arguments: Sequence[str]) -> str:
    """Join `arguments` with spaces. Their own whitespace becomes `_`, so a regex can count them."""
    return " ".join(re.sub(r"\s", "_", argument) for argument in arguments)


def changes_path(script: str) -> bool:
    """Return whether `script` may change PATH before it runs a program."""
    return bool(_CHANGES_PATH.search(script))


def parse_commands(
    script: str, directory: str = ".", depth: int = 0, parent: Command | None = None
) -> Iterator[Command]:
    """Yield each command in `script`, including those that it passes to another shell."""
    if depth > _MAX_NESTING_DEPTH:
        return
    # Iterative, because the tree of a chain of && is as deep as the chain is long.
    stack = [(_parse_script(script), _ShellState(directory))]
    while stack:
        node, state = stack.pop()
        for nested_script in _find_backtick_scripts(node):
            yield from parse_commands(nested_script, state.directory, depth + 1, parent)
        if node.type == "command":
            arguments = _get_arguments(node, _remove_quotes)
            command = Command(arguments, state.directory, _get_arguments(node, _get_text), parent)
            yield command
            for nested_script in _find_nested_scripts(arguments, node):
                yield from parse_commands(nested_script, state.directory, depth + 1, command)
            if arguments[:1] in (("cd",), ("pushd",)) and arguments[1:]:
                path = os.path.expanduser(os.path.expandvars(arguments[-1]))
                state.directory = os.path.join(state.directory, path)
            elif arguments[:1] == ("popd",):  # As after `cd -`, the directory is unknown.
                state.directory = os.path.join(state.directory, "-")
        if not _is_backtick_substitution(node):
            if node.type in _SUBSHELL_NODE_TYPES:
                state = _ShellState(state.directory)
            stack += [(child, state) for child in reversed(node.named_children)]


def _parse_script(script: str) -> Node:
    parser = Parser(Language(tree_sitter_bash.language()))
    return parser.parse(script.encode(errors="replace")).root_node


def _is_or_list(node: Node) -> bool:
    return node.type == "list" and any(child.type == "||" for child in node.children)


def _ends_in_success(node: Node) -> bool:
    """Return whether the last statement in `node` always exits with 0."""
    if not (statements := [child for child in node.named_children if child.type != "comment"]):
        return False
    last = statements[-1].child_by_field_name("body") or statements[-1]  # Without redirects.
    if _is_or_list(last):
        return _ends_in_success(last)
    return last.type == "command" and bool(_ALWAYS_SUCCEEDS.match(_get_text(last)))


def _count_wrapper_arguments(arguments: Sequence[str]) -> int:
    return match[0].count(" ") if (match := _WRAPPER.match(flatten_arguments(arguments))) else 0


def _is_run_directly(command: Command) -> bool:
    if command.parent is None:
        return True
    arguments = command.parent.arguments
    program = os.path.basename(arguments[_count_wrapper_arguments(arguments)])
    return program in (*_SHELLS, "eval") and _is_run_directly(command.parent)


def _find_programs(arguments: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the index and the base name of each of `arguments` that may be run as a program."""
    for index, argument in enumerate(arguments):
        name = os.path.basename(argument)
        yield index, UNKNOWN_PROGRAM if re.search(r"[$`)]", name) else name
        is_user_name = index and arguments[index - 1] in ("-u", "-g", "--user")  # sudo -u git gh
        if name in _PROGRAMS_THAT_RUN_NO_ARGUMENT and not is_user_name:
            return


def _find_nested_scripts(arguments: Sequence[str], command: Node) -> list[str]:
    """Return the scripts that `command` passes to another shell."""
    for index, name in _find_programs(arguments):
        if name in _PROGRAMS_THAT_EVALUATE_ARGUMENTS:
            return [" ".join(arguments[index + 1 :]), *arguments[index + 2 :]]
        if name in _SCRIPT_OPTIONS:
            remaining = arguments[index + 1 :]
            for option_index, argument in enumerate(remaining):
                if re.fullmatch(_SCRIPT_OPTIONS[name], argument):
                    return _get_operands(remaining[option_index:])[:1]
            if name in _SHELLS and ("-s" in remaining or not _get_operands(remaining)):
                return list(_find_stdin_text(command))
    return []


def _get_operands(arguments: Sequence[str]) -> list[str]:
    """Return the `arguments` that are neither options nor the value in `-o pipefail`."""
    return [
        argument
        for previous, argument in pairwise(["", *arguments])
        if not argument.startswith(("-", "+")) and not re.fullmatch(r"[-+][a-z]*[oO]", previous)
    ]


def _find_stdin_text(command: Node) -> Iterator[str]:
    """Yield the possible input of `command`, from a here-document or the preceding command."""
    sources = [command]
    if (pipeline := command.parent) and pipeline.type == "pipeline":
        if previous := command.prev_named_sibling:
            sources.append(_get_last_command(previous))
            arguments = _get_arguments(sources[-1], _remove_quotes)[1:]
            yield from (argument.replace("\\n", "\n") for argument in arguments)
            yield " ".join(arguments)
        elif pipeline.parent and pipeline.parent.type == "heredoc_redirect":
            # In `cat <<E | sh`, the grammar puts the pipeline inside the redirect.
            yield from _find_here_documents(pipeline.parent)
    for source in sources:
        for redirect in _get_redirects(source):
            yield from _find_here_documents(redirect)


def _find_here_documents(redirect: Node) -> Iterator[str]:
    for child in redirect.named_children:
        if redirect.type == "herestring_redirect" or child.type == "heredoc_body":
            yield _remove_quotes(child)


def _get_last_command(node: Node) -> Node:
    while node.type in ("redirected_statement", "list", "pipeline") and node.named_children:
        node = node.named_children[0 if node.type == "redirected_statement" else -1]
    return node


def _get_redirects(command: Node) -> list[Node]:
    # The grammar attaches them to the whole list or pipeline that ends with the command.
    outer = command
    while outer.parent and outer.parent.type in ("list", "pipeline") and not outer.next_sibling:
        outer = outer.parent
    nodes = [command]
    if outer.parent and outer.parent.type == "redirected_statement":
        nodes.append(outer.parent)
    return [child for node in nodes for child in node.children if "_redirect" in child.type]


def _get_arguments(command: Node, convert: Callable[[Node], str]) -> tuple[str, ...]:
    nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    for redirect in _get_redirects(command):
        # The grammar parses the arguments after `>file` as further destinations.
        nodes += redirect.children_by_field_name("destination")[1:]
        nodes += redirect.children_by_field_name("argument")
    arguments: list[str] = []
    source, previous_end = command.text or b"", -1
    for node in (node for node in nodes if node.is_named):
        # The grammar splits an argument at a line continuation, where the shell joins it.
        separator = source[previous_end - command.start_byte : node.start_byte - command.start_byte]
        prefix = arguments.pop() if arguments and separator == b"\\\n" else ""
        arguments.append(prefix + convert(node))
        previous_end = node.end_byte
    return tuple(arguments)


def _remove_quotes(node: Node) -> str:
    text = _get_text(node)
    match node.type:
        case "command_name" | "concatenation" | "translated_string":
            return "".join(map(_remove_quotes, node.named_children))
        case "word":
            return re.sub(r"\\(.)", r"\1", text)
        case "raw_string":
            return text[1:-1]
        case "string":
            return re.sub(r'\\\n|\\([$`"\\])', r"\1", text[1:-1])
        case "ansi_c_string":
            return _ANSI_C_ESCAPE.sub(lambda m: m[0].encode().decode("unicode_escape"), text[2:-1])
    return text


def _find_backtick_scripts(node: Node) -> Iterator[str]:
    # The grammar merges adjacent backtick substitutions, and misses those in a here-document.
    text = _get_text(node) if _is_backtick_substitution(node) else ""
    if node.type == "heredoc_redirect":
        parts = {child.type: _get_text(child) for child in node.children}
        if not re.search(r"['\"\\]", parts.get("heredoc_start", "")):
            text = parts.get("heredoc_body", "")
    scripts = filter(None, _BACKTICK_PATTERN.findall(text))
    return (re.sub(r"\\([$`\\])", r"\1", script) for script in scripts)


def _is_backtick_substitution(node: Node) -> bool:
    return node.type == "command_substitution" and _get_text(node).lstrip().startswith("`")


def _get_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
