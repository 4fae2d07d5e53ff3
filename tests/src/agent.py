"""An agent with Claude Code's hooks and transcript, which does what each line of its input says.

A line is `prompt`, `run` or `say` with its text, as JSON. `outside` runs a command without the hooks.
"""
import json
import os
import subprocess
import sys

SESSION = os.urandom(4).hex()
TRANSCRIPT = os.environ.get("TRANSCRIPT")


def hook(name, **fields):
    event = {"session_id": SESSION, "cwd": os.getcwd(), "transcript_path": TRANSCRIPT, "hook_event_name": name, **fields}
    command = [os.environ.get("BELAY", "belay"), "hook", "claude"]
    return subprocess.run(command, input=json.dumps(event), text=True, stdout=subprocess.PIPE, check=True).stdout


def note(role, *content):
    if TRANSCRIPT:
        with open(TRANSCRIPT, "a") as file:
            print(json.dumps({"type": role, "message": {"content": content}}), file=file)


def run(call, line):
    tool = {"tool_name": "Bash", "tool_input": {"command": line}, "tool_use_id": call}
    note("assistant", {"type": "tool_use", "id": call, "name": "Bash", "input": tool["tool_input"]})
    # After a rewind the first try is denied.
    if "deny" in hook("PreToolUse", **tool):
        hook("PreToolUse", **tool)
    done = subprocess.run(["bash", "-c", line], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output = f"Exit code {done.returncode}\n{done.stdout}" if done.returncode else done.stdout
    note("user", {"type": "tool_result", "tool_use_id": call, "content": output, "is_error": done.returncode != 0})
    if done.returncode:
        hook("PostToolUseFailure", error=output, **tool)
    else:
        hook("PostToolUse", tool_response={"stdout": output}, **tool)


for number, (verb, text) in enumerate(map(json.loads, sys.stdin)):
    if verb == "prompt":
        note("user", {"type": "text", "text": text})
        hook("UserPromptSubmit", prompt=text)
    elif verb == "run":
        run(f"{SESSION}-{number}", text)
    elif verb == "say":
        note("assistant", {"type": "text", "text": text})
        hook("Stop", last_assistant_message=text)
    else:
        subprocess.run(["bash", "-c", text], stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)
    print("done", flush=True)
