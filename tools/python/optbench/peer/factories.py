"""Makes each subject's optimizer."""

import dis
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from optbench.peer.case import Case, Groups, MissingPackageError, UnsupportedError
from optbench.specs import RULES


@functools.cache
def _function_at(subject: str) -> Callable[..., Any]:
    file, _, name = subject.rpartition(":")
    path = Path(file).absolute()
    spec = importlib.util.spec_from_file_location(f"subject_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {file}")
    sys.path.insert(1, str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise ImportError(f"{file} has no function {name!r}")
    return function


def _users_arguments(case: Case) -> dict[str, Any]:
    parameters = inspect.signature(_function_at(case.subject)).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in case.arguments().items() if takes_any or key in parameters}


def _users_own(case: Case, groups: Groups) -> Any:
    function, arguments = _function_at(case.subject), _users_arguments(case)
    try:
        return function(groups, **arguments)
    except TypeError as error:
        # It may lack a flag, or be for another rule. Any other TypeError is a fault of its own.
        optional = [
            key for rule in RULES.values() for key in (*rule.required_numbers, *rule.options)
        ]
        if "argument" in str(error) and any(f"'{key}'" in str(error) for key in optional):
            why = f"its factory is not for {case.rule.spec['title']}, or lacks a setting: {error}"
            raise UnsupportedError(why) from error
        raise


def make_optimizer(case: Case, groups: Groups) -> Any:
    if is_users_own(case):
        return _users_own(case, groups)
    if case.subject not in case.rule.code.SUBJECTS:
        raise UnsupportedError(f"it has no {case.rule.spec['title']}")
    try:
        return case.rule.code.SUBJECTS[case.subject](case, groups)
    except ModuleNotFoundError as error:
        if error.name is None or "." in error.name:
            raise  # The package is there, but of another version.
        raise MissingPackageError(
            f"{case.subject} needs the package {error.name}, which {sys.executable} does not "
            "have; install it, or name another interpreter with --subject-python"
        ) from error


def _passes_settings_on(function: Callable[..., Any]) -> bool:
    """Whether it makes a call with `**`, as `return MyAdam(groups, **settings)` does."""
    if not inspect.isfunction(function):
        return True
    return any(step.opname == "CALL_FUNCTION_EX" for step in dis.get_instructions(function))


def takes_setting(case: Case, key: str, make_groups: Callable[[], Groups]) -> bool:
    """Whether the factory accepted the case's value, so that the optimizer must have it.

    A factory such as `make(groups, lr, **unused)` is given every setting, and takes one. It shows
    that by passing none on, and by making the same optimizer without the setting.
    """
    if not is_users_own(case):
        return key in case.arguments()
    function, arguments = _function_at(case.subject), _users_arguments(case)
    if key not in arguments:
        return False
    if key in inspect.signature(function).parameters or _passes_settings_on(function):
        return True
    others = {name: value for name, value in arguments.items() if name != key}
    try:
        made = [function(make_groups(), **given).param_groups[0] for given in (arguments, others)]
    except Exception:
        return True
    return bool(made[0].get(key) != made[1].get(key))


def is_users_own(case: Case) -> bool:
    return not any(case.subject in rule.code.SUBJECTS for rule in RULES.values())


def takes_decoupled_gradients(case: Case) -> bool:
    """Whether the optimizer reads `decoupled_grad`, whose dtype need not be the weight's."""
    return case.subject == "te"


def keeps_own_master(case: Case, master: str | None) -> bool:
    """Whether an optimizer that reads `grad` holds such a master, so that the trainer need not."""
    return case.subject == "flashoptim" and master == "kahan"
