"""Prints how Harbor's own code reads the task directories given, in the form of `belay eval --dry-run`."""

import json
import sys
import types
import typing
import warnings
from pathlib import Path

# Python 3.11 lacks this decorator, which only type checkers read.
typing.override = lambda method: method
# The package's own module would import all of Harbor.
sys.modules["harbor"] = types.ModuleType("harbor")
sys.modules["harbor"].__path__ = [str(Path(path) / "harbor") for path in sys.path]
from harbor.environments import definition  # noqa: E402
from harbor.models.task.task import Task  # noqa: E402

warnings.simplefilter("ignore")


def network(policy):
    mode = policy.network_mode.value
    return {"mode": mode, "allowed_hosts": policy.allowed_hosts} if mode == "allowlist" else {"mode": mode}


def files(directory, image):
    if definition.should_upload_environment_dir(directory, docker_image=image):
        return "copied"
    return "unused" if definition.should_use_prebuilt_docker_image(directory, docker_image=image, force_build=False) else "built"


def read(directory):
    try:
        task = Task(directory)
    except ValueError:
        return None
    config, environment = task.config, task.config.environment

    def phase(own):
        policy = own.explicit_phase_policy() or environment.resolve_baseline()
        user = None if own.user is None else str(own.user)
        return {"network": network(policy), "timeout_sec": own.timeout_sec, "user": user, "env": getattr(own, "env", {})}

    return {
        "instruction": task.instruction,
        "files": files(Path(directory) / "environment", environment.docker_image),
        "cpus": environment.cpus and float(environment.cpus),
        "healthcheck": environment.healthcheck and environment.healthcheck.model_dump(),
        "environment": {"network": network(environment.resolve_baseline()), "timeout_sec": environment.build_timeout_sec, "user": None, "env": environment.env},
        "agent": phase(config.agent),
        "verifier": phase(config.verifier),
        **{name: getattr(environment, name) for name in ["docker_image", "workdir", "memory_mb", "storage_mb"]},
    }


print(json.dumps([read(directory) for directory in sys.argv[1:]]))
